"""The tensors that two models both have, with their values in each on one feed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from onnxfold.runtimes import Values
from onnxfold.verification.probes.model import ModelUnderTest, side_by_side
from onnxfold.verification.tolerance import Gap, Tolerance, Tolerances

_MOST_GUESSES = 8
MOST_ELEMENTS = 100_000_000  # Held at once from each model.


class Trace:
    """A source along the path of one feed, with as many of its inner tensors as memory allows."""

    def __init__(
        self,
        source: ModelUnderTest,
        feed: Values,
        outputs: Sequence[str],
        is_small: bool,
        room: int = MOST_ELEMENTS,
    ) -> None:
        self.feed, self.source = feed, source.along_path_of(feed)
        flow = self.source.flow
        inner = [name for name in flow.parents if name not in flow.containers and name not in feed]
        if not is_small:
            inner = _thinned(self.source.sizes(feed, inner), room)
        chosen = {*inner, *outputs}
        self.names = [*(name for name in flow.parents if name in chosen), *outputs]
        self.fetched: Values = {}

    @property
    def values(self) -> Values:
        self.fetched = self.fetched or self.source.fetch(self.feed, self.names)
        return self.fetched


def _thinned(sizes: dict[str, int], room: int) -> list[str]:
    """Spend half of the room on the smallest tensors, and half on evenly spaced others from the last."""
    by_size = sorted(sizes, key=sizes.__getitem__)
    totals = accumulate(sizes[name] for name in by_size)
    kept = {name for name, total in zip(by_size, totals, strict=True) if total <= room / 2}
    large = [name for name in sizes if name not in kept]
    share = room / 2 / max(sum(sizes[name] for name in large), 1)
    credit = room / 4
    for name in reversed(large):
        credit += sizes[name] * share
        if sizes[name] <= credit:
            credit -= sizes[name]
            kept.add(name)
    return [name for name in sizes if name in kept]


class Pairing:
    """`want` has the source's values and `got` the candidate's. `gaps` follows the source's order."""

    def __init__(
        self, trace: Trace, candidate: ModelUnderTest, outputs: Sequence[str], tolerances: Tolerances
    ) -> None:
        self._trace, self.source, self.feed = trace, trace.source, trace.feed
        self.candidate = candidate.along_path_of(self.feed)
        self.outputs, self._tolerances = outputs, tolerances
        self.foreign, self.acceptance = tolerances.foreign, tolerances.acceptance
        self.is_strict = tolerances.is_strict
        self._blind: dict[str, bool] = {}
        self._fetch(self._squashed_inputs())
        if self.foreign and (moved := self._moved_names()):
            self._fetch(moved)

    def _fetch(self, renames: dict[str, str]) -> None:
        self.candidate = self.candidate.renamed(renames) if renames else self.candidate
        flow = self.candidate.flow
        names = self._trace.names
        shared = [n for n in names if n in self.outputs or (n in flow.parents and n not in flow.containers)]
        self.want, got = side_by_side(
            lambda: self._trace.values, lambda: self.candidate.fetch(self.feed, shared)
        )
        self.got = {name: value for name, value in got.items() if name in self.want}
        self.gaps = {name: self.gap(name, value) for name, value in self.got.items()}

    def _squashed_inputs(self) -> dict[str, str]:
        """Pair what goes into the same Sigmoid or Tanh, whatever its names: only that can show damage."""
        ours, theirs = (
            {(n.op, n.output.name): n.inputs[0].name for n in s.ir.graph if n.op in ("Sigmoid", "Tanh")}
            for s in (self.source, self.candidate)
        )
        inner = self.candidate.flow.parents.keys() - set(self.outputs)
        pairs = {
            ours[key]: name for key, name in theirs.items() if ours.get(key, name) != name and name in inner
        }
        return {
            name: our
            for our, name in pairs.items()
            if our in self.source.flow.parents and our not in inner and our not in self.outputs
        }

    def _moved_names(self) -> dict[str, str]:
        """Find tensors that kept an early name for what the source computes later, as fused nodes do."""
        moved: dict[str, str] = {}
        differing = [n for n, gap in self.gaps.items() if gap.peak > self.limit(n) and n not in self.outputs]
        for name in differing:
            vanished = self.source.flow.below([name], stop_at=self.gaps) - self.gaps.keys()
            for later in sorted(vanished & self.want.keys() - set(moved.values()))[:_MOST_GUESSES]:
                if self.gap(later, self.got[name]).peak <= self.limit(later) and not self.is_blind(later):
                    moved[name] = later
        return moved

    def _tolerance(self, name: str) -> Tolerance:
        return self._tolerances.of(self.source.flow, name)

    def gap(self, name: str, value: Any) -> Gap:
        return self._tolerance(name).gap(self.want[name], value)

    def limit(self, name: str) -> float:
        return self._tolerance(name).limit(self.want[name])

    def rounding(self, name: str) -> float:
        return self._tolerance(name).rounding_for(self.want.get(name, self.feed.get(name)))

    def source_rounding(self, name: str) -> float:
        value = self.want.get(name, self.feed.get(name))
        return Tolerance(self.source.flow.rounding.get(name, 0.0)).rounding_for(value)

    def is_blind(self, name: str) -> bool:
        if self._tolerances.extreme:  # Flat values are then expected, and only the outputs matter.
            return False
        if name not in self._blind:
            self._blind[name] = self._tolerance(name).is_blind(self.want[name])
        return self._blind[name]

    @cached_property
    def after_step(self) -> set[str]:
        """The tensors whose own region can turn rounding into a whole step."""
        flow = self.source.flow
        return flow.steps.keys() | flow.below(flow.steps.keys() - self.gaps.keys(), stop_at=self.gaps)

    def is_last_to_see(self, name: str) -> bool:
        later = self.source.flow.below([name]) & self.gaps.keys()
        return all(map(self.is_blind, later))

    def healed(self, differing: Sequence[str], agreeing: Iterable[str]) -> set[str]:
        """Return the inner tensors after which a tensor that can show damage agrees again."""
        if not differing:
            return set()
        flow = self.candidate.flow
        later = flow.below(differing)
        witnesses = [name for name in agreeing if name in later and not self.is_blind(name)]
        return (flow.above(witnesses) & set(differing)) - set(self.outputs)
