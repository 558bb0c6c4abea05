"""One session in which any layer can be switched to any of its forms, and what it shows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxfold.passes.precision.quantize.layers import Layer
from onnxfold.passes.precision.quantize.writing import FORMS, switch_name
from onnxfold.pipeline.quantization.gauge import Gauge, Sample
from onnxfold.pipeline.quantization.knapsack import Choice, Totals, choose
from onnxfold.pipeline.quantization.offers import Offers
from onnxfold.pipeline.quantization.runner import Runner
from onnxfold.pipeline.quantization.sensitivity import NEGLIGIBLE, attribute
from onnxfold.verification.accuracy import Distances
from onnxfold.verification.probes.model import ProbeSession

_MOST_TRIES = 5
_NEAR_ENOUGH = 0.92  # Of the aim.
_ON, _OFF = np.array(True), np.array(False)


class Probe:
    def __init__(self, path: Path, offers: Offers, runner: Runner, gauge: Gauge) -> None:
        self._path, self._runner, self._gauge = path, runner, gauge
        self._off = {switch_name(layer, form): _OFF for layer, forms in offers.items() for form in forms}
        self._session: ProbeSession | None = None
        self._measured: dict[frozenset[tuple[str, str]], list[Distances]] = {}
        self.loads: dict[tuple[str, str], float] = {}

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

    def find_loads(self, offers: Offers, layers: Mapping[str, Layer], runs: int) -> None:
        """The coarsest forms get the runs. A finer form's loads follow them, unless runs are left."""
        gauge = self._gauge
        prior: dict[str, float] = {}
        for form in reversed(FORMS):
            kinds = {name: layers[name].tensor.shape for name, forms in offers.items() if form in forms}
            if not kinds:
                continue
            is_minor = form == next(iter(FORMS)) and bool(prior)
            everywhere = self._measure(dict.fromkeys(kinds, form), gauge.search[: 1 if is_minor else None])
            total = gauge.load(everywhere)
            if not is_minor:
                self._measured[frozenset(dict.fromkeys(kinds, form).items())] = everywhere
            # Where all of a form fits, its single layers matter only to the report.
            later = sum(
                other in forms
                for other in list(FORMS)[1 : list(FORMS).index(form)]
                for forms in offers.values()
            )
            share = 0 if total <= NEGLIGIBLE else runs // 4 if gauge.bound(everywhere) < 0.9 else runs
            share = share * 2 // 3 if later else share
            count = min(max(share // len(kinds), 1), len(everywhere))
            telling = sorted(range(len(everywhere)), key=lambda at: -gauge.load([everywhere[at]]))[:count]
            samples = [gauge.search[at] for at in telling]
            ratio = (
                total / (gauge.load([everywhere[at] for at in telling]) or 1) if math.isfinite(total) else 1.0
            )

            def load_of(
                names: Sequence[str], form: str = form, samples: list[Sample] = samples, ratio: float = ratio
            ) -> float:
                return ratio * gauge.load(self._measure(dict.fromkeys(names, form), samples))

            loads = attribute(kinds, total, prior, load_of, share // count)
            self.loads |= {(name, form): load for name, load in loads.items()}
            scale = sum(prior.get(name, 0.0) for name in loads) / (
                sum(loads[n] for n in loads if n in prior) or 1
            )
            prior |= {name: load * (scale or 1) for name, load in loads.items()}
            runs -= min(share, len(kinds) * count)

    def fill(self, offers: Offers, exact: Totals, aim: float) -> Choice:
        """Return the best choice whose measured error stays under the aim. Loads add up only roughly."""
        best: Choice = {}
        allowance, low, high = 0.8 * aim**2, 0.0, math.inf
        everything = choose(offers, self.loads, exact, math.inf)
        for _ in range(_MOST_TRIES):
            choice = choose(offers, self.loads, exact, allowance)
            bound = self._gauge.bound(self.errors(choice)) if choice else 0.0
            spent = sum(self.loads[item] for item in choice.items())
            if bound <= aim:
                best, low = min(best, choice, key=lambda each: exact.after(offers, each).cost), allowance
                if choice == everything or bound > _NEAR_ENOUGH * aim:
                    break
            else:
                high = spent
            allowance = (spent or allowance) * min(max(0.97 * aim / (bound or 1e-9), 0.2), 2) ** 2
            if not low < allowance < high:
                allowance = (low + high) / 2 if high < math.inf else 1.3 * low
        return best
