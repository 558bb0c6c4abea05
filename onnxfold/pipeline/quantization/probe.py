"""One session in which any layer can be switched to any of its forms, and what it shows."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxfold.passes.precision.quantize.layers import Layer
from onnxfold.passes.precision.quantize.storage import Float16Storage
from onnxfold.passes.precision.quantize.writing import FORMS, switch_name
from onnxfold.pipeline.quantization.gauge import Gauge, Sample
from onnxfold.pipeline.quantization.knapsack import Choice, Totals, choose
from onnxfold.pipeline.quantization.offers import Offers
from onnxfold.pipeline.quantization.runner import Runner
from onnxfold.pipeline.quantization.sensitivity import attribute
from onnxfold.verification.accuracy import Distances
from onnxfold.verification.probes.model import ProbeSession

_MOST_TRIES = 8
_SURPRISE = 1.5  # A choice with this many times its expected load has its layers measured again.
_FEWEST_RUNS = 8
_MOST_SAMPLES = 4  # For one layer's load: those on which the form does worst.
_NEAR_ENOUGH, _SHORT_OF = 0.92, 0.97  # Of the aim: a choice that will do, and the one that is tried for.
_CAPACITIES = (0.1, 2.0)  # Beyond these, errors are too large to add up.
_ON, _OFF = np.array(True), np.array(False)


class Probe:
    def __init__(self, path: Path, offers: Offers, runner: Runner, gauge: Gauge) -> None:
        self._path, self._runner, self._gauge = path, runner, gauge
        self._off = {switch_name(layer, form): _OFF for layer, forms in offers.items() for form in forms}
        self._session: ProbeSession | None = None
        self._measured: dict[frozenset[tuple[str, str]], list[Distances]] = {}
        self.loads: dict[tuple[str, str], float] = {}
        self._capacity = 0.8  # The sum of the loads that goes with a bound of 1.
        self._spare_runs = 0

    def release(self) -> None:
        """Let go of the weights, to make room for other sessions."""
        self._session = None

    def _measure(self, choice: Choice, samples: Sequence[Sample]) -> list[Distances]:
        self._session = self._session or self._runner.load(self._path, "none")
        switches = self._off | {switch_name(layer, form): _ON for layer, form in choice.items()}
        return self._gauge.measure(self._session, samples, switches)

    def errors(self, choice: Choice) -> list[Distances]:
        """Measure on all of the search's samples."""
        key = frozenset(choice.items())
        if key not in self._measured:
            self._measured[key] = self._measure(choice, self._gauge.search)
        return self._measured[key]

    def find_loads(self, offers: Offers, layers: Mapping[str, Layer], runs: int, seconds: float) -> None:
        """Spend these runs or seconds. The coarsest form comes first, and its loads suggest the others'."""
        kinds = {
            form: found
            for form in reversed(FORMS)
            if (found := {name: layers[name].tensor.shape for name in offers if form in offers[name]})
        }
        prior: dict[str, float] = {}
        self._measure({}, [])  # Loads the session.
        coarsest, started = next(iter(kinds)), self._runner.clock()
        count = len(self.errors(dict.fromkeys(kinds[coarsest], coarsest)))
        runs = min(runs, int(max(seconds, 0) * count / max(self._runner.clock() - started, 1e-6)))
        self._spare_runs = runs * 2 // 3
        for position, (form, found) in enumerate(kinds.items()):
            has_successor = any(later != Float16Storage.name for later in list(kinds)[position + 1 :])
            loads, spent = self._loads_in(form, found, prior, runs * 2 // 3 if has_successor else runs)
            self.loads |= {(name, form): load for name, load in loads.items()}
            shared = loads.keys() & prior.keys()
            scale = math.fsum(map(prior.__getitem__, shared)) / (
                math.fsum(map(loads.__getitem__, shared)) or 1
            )
            prior |= {name: load * (scale or 1) for name, load in loads.items()}
            runs -= spent
        bound = self._gauge.bound(self.errors(dict.fromkeys(kinds[coarsest], coarsest)))
        total = math.fsum(self.loads[name, coarsest] for name in kinds[coarsest])
        if total > 0 and bound > 0:
            self._capacity = min(max(total / bound**2, _CAPACITIES[0]), _CAPACITIES[1])

    def _loads_in(
        self, form: str, kinds: Mapping[str, Hashable], prior: Mapping[str, float], runs: int
    ) -> tuple[dict[str, float], int]:
        """Return the layers' loads, and the runs that they took."""
        gauge, choice = self._gauge, dict.fromkeys(kinds, form)
        is_minor = form == Float16Storage.name and bool(prior)
        everywhere = self._measure(choice, gauge.search[:1]) if is_minor else self.errors(choice)
        if gauge.bound(everywhere) < _NEAR_ENOUGH:  # Single layers then matter only to the report.
            runs = 0 if is_minor else min(runs // 2, len(kinds))
        return self._shared_out(choice, everywhere, kinds, prior, runs)

    def _shared_out(
        self,
        choice: Choice,
        errors: list[Distances],
        kinds: Mapping[str, Hashable],
        prior: Mapping[str, float],
        runs: int,
    ) -> tuple[dict[str, float], int]:
        """Find whose these errors of a choice are, on the samples where they are worst."""
        gauge, total = self._gauge, self._gauge.load(errors)
        count = min(max(runs // len(kinds), 1), len(errors), _MOST_SAMPLES)
        telling = sorted(range(len(errors)), key=lambda at: -gauge.load([errors[at]]))[:count]
        samples = [gauge.search[at] for at in telling]
        ratio = total / (gauge.load([errors[at] for at in telling]) or 1) if total < math.inf else 1.0

        def load_of(names: Sequence[str]) -> float:
            return ratio * gauge.load(self._measure({name: choice[name] for name in names}, samples))

        return attribute(kinds, total, prior, load_of, runs // count), min(runs, len(kinds) * count)

    def _learn_from(self, choice: Choice) -> bool:
        """A choice favours the layers whose loads were underrated. If it shows that, measure them again."""
        errors, believed = (
            self.errors(choice),
            {name: self.loads[name, form] for name, form in choice.items()},
        )
        if self._spare_runs < _FEWEST_RUNS or self._gauge.load(errors) < _SURPRISE * sum(believed.values()):
            return False
        loads, spent = self._shared_out(choice, errors, choice, believed, self._spare_runs // 2)
        self.loads |= {(name, choice[name]): load for name, load in loads.items()}
        self._spare_runs -= spent
        return True

    def fill(self, offers: Offers, exact: Totals, aim: float, seconds: float) -> Choice:
        """Return the best choice whose measured error stays under the aim. Loads add up only roughly.

        Once one is found, no other is tried after these seconds.
        """
        best: Choice = {}
        allowance, low, high = self._capacity * (_SHORT_OF * aim) ** 2, 0.0, math.inf
        deadline = self._runner.clock() + seconds
        everything = choose(offers, self.loads, exact, math.inf)
        for _ in range(_MOST_TRIES):
            choice = choose(offers, self.loads, exact, allowance)
            bound = self._gauge.bound(self.errors(choice)) if choice else 0.0
            if bound <= aim:
                best, low = min(best, choice, key=lambda each: exact.after(offers, each).cost), allowance
                if choice == everything or bound > _NEAR_ENOUGH * aim:
                    break
            if best and self._runner.clock() > deadline:
                break
            if bound > aim and self._learn_from(choice):
                low = 0.0
            spent = sum(self.loads[item] for item in choice.items())
            high = spent if bound > aim else high
            allowance = (spent or allowance) * min(max(_SHORT_OF * aim / (bound or 1e-9), 0.2), 2) ** 2
            if not low < allowance < high:
                allowance = (low + high) / 2 if high < math.inf else 1.3 * low
        return best
