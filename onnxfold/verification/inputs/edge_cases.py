"""Choose the edge cases of a check: sizes and values that noise at small sizes never has."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxfold.runtimes import RunError, Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.inputs.bounds import bounds_of
from onnxfold.verification.inputs.feeds import FeedSpec, FloatStyle, takes_edge_values
from onnxfold.verification.inputs.search import Case, Search
from onnxfold.verification.inputs.signature import Sizes
from onnxfold.verification.probes.flow import HEAD_DEPTH
from onnxfold.verification.probes.model import ModelUnderTest

EMPTY, SPLIT, LEAST, LONG = "an empty batch", "unequal dims of one name", "least sizes", "a long axis"
_VALUES: dict[FloatStyle, str] = {
    "whole": "whole numbers",
    "bounds": "values at the graph's bounds",
    "signs": "ties",
    "zeros": "zeros",
    "flat": "flat values",
    "offset": "offset values",
    "wide": "large values",
}
_EXACT = ("whole", "bounds", "signs", "zeros", "flat")
# Primes. The longest is tried only after a quick run of the next, since work may grow as a cube.
_LONGEST, _LENGTHS = 2053, (263, 131, 67)
_QUICK_SECONDS = 0.005
_AFFORDABLE_SECONDS = 0.04
_LONG_SECONDS = 0.1
_SPLIT_SECONDS = 0.5
_ENOUGH_ROWS = 128
_MOST_DRAWS = 32
_MOST_KEYS = 3
_LARGE_ELEMENTS = 1 << 20
_ROOMY_ELEMENTS = 1 << 17

Attempt = Callable[[str, FeedSpec], "Case | None"]


class EdgeCase(NamedTuple):
    kind: str
    feed: Values
    case: Case | None  # None where a run of the whole source costs too much.
    style: FloatStyle | None = None  # None if only the sizes are unusual.

    @property
    def is_exact(self) -> bool:
        """Whether the values are those that people feed exactly, so that a step must not move."""
        return self.style in _EXACT


class EdgeSearch:
    """`attempt` runs the source on a spec of some kind, and returns None where the source refuses it."""

    def __init__(self, search: Search, source: ModelUnderTest, attempt: Attempt) -> None:
        self._search, self._source, self._attempt = search, source, attempt
        self._signature, self._open = search.signature, search.signature.open
        self._small = search.cases[0]  # The cheapest run that has data in it.
        self._roomy: Case | None = None  # A quick run with many rows.

    def sizes(self, empty: bool, split_names: bool, broadcasts: bool) -> Iterator[EdgeCase]:
        """`broadcasts`: one of the dims that share a name may also be 1."""
        search = self._search
        if not search.is_light and (least := self._first(LEAST, search.least(search.base))):
            self._small = least
            yield EdgeCase(LEAST, least.feed, least)
        found = [(EMPTY, self._first(EMPTY, self._empty()))] if empty else []
        if split_names:
            for count, spec in enumerate(self._split(broadcasts)):
                if count < 2 or sum(case.cost for _, case in found if case) < _SPLIT_SECONDS:
                    found.append((SPLIT, self._attempt(SPLIT, spec)))
        yield from (EdgeCase(kind, case.feed, case) for kind, case in found if case)

    def long_axes(self, always_whole: bool) -> Iterator[EdgeCase]:
        """Call `sizes` first. `always_whole`: the feed alone is not enough to run a candidate."""
        for key in self._long_keys():
            if self._search.is_costly and not always_whole:  # The sizes that it predicts would grow too.
                small, unit = _spec_of(self._small), self._signature.sizes[key].unit
                length = unit * math.ceil(max(_LENGTHS[-1], 2 * small.sizes[key]) / unit)
                yield EdgeCase(
                    LONG, self._search.maker.make(replace(small, sizes=small.sizes | {key: length})), None
                )
            elif case := self._long(key):
                yield EdgeCase(LONG, case.feed, case)

    def values(self, always_whole: bool) -> Iterator[EdgeCase]:
        """Call `long_axes` first."""
        search = self._search
        is_large = search.maker.elements(search.base) > _LARGE_ELEMENTS
        start = self._roomy or (self._small if is_large else search.cases[0])
        infos = [
            info
            for info in self._signature.inputs
            if info.name not in search.maker.pins and takes_edge_values(info)
            if getattr(start.feed[info.name], "size", 0)
        ]
        if not infos:
            return
        flow = self._source.flow
        has_steps = any(flow.depth[name] <= HEAD_DEPTH for name in flow.steps)
        wanted = {
            "signs": has_steps,
            "bounds": any(any(info.bounds) for info in infos),
            "wide": not search.tried_wide,
        }
        # A moved step or a broken tie shows in few rows of a hundred.
        rows = max(math.prod(start.feed[info.name].shape[:-1]) for info in infos)
        draws = min(_ENOUGH_ROWS // rows, _MOST_DRAWS, int(4 * _QUICK_SECONDS / max(start.cost, 1e-4)))
        seconds = start.cost
        for style, kind in _VALUES.items():
            is_repeated = has_steps and style in ("whole", "bounds", "signs")
            for draw in range(max(draws * is_repeated, 1) * wanted.get(style, True)):
                spec = replace(_spec_of(start), floats=style, draw=2 * draw)
                if seconds > _AFFORDABLE_SECONDS and not always_whole:
                    yield EdgeCase(kind, search.maker.make(spec), None, style)
                elif case := self._attempt(kind, spec):
                    seconds = case.cost  # A loop may make many more trips on these values.
                    yield EdgeCase(kind, case.feed, case, style)

    def _first(self, kind: str, specs: Iterator[FeedSpec]) -> Case | None:
        return next(filter(None, (self._attempt(kind, spec) for spec in specs)), None)

    def _empty(self) -> Iterator[FeedSpec]:
        sizes, spec = self._signature.sizes, self._search.base
        batches = [key for key in self._open if sizes[key].kind == "batch"]
        leading = [info.dims[0] for info in self._signature.inputs if info.dims]
        keys = batches or [key for key in self._open if key in leading and sizes[key].kind != "past"]
        if keys:
            yield replace(spec, sizes=spec.sizes | dict.fromkeys(keys, 0))

    def _split(self, broadcasts: bool) -> Iterator[FeedSpec]:
        """Exporters reuse names for sizes that differ, so try the later dims of a name at others."""
        places: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for name, axis, key in self._signature.places:
            places[key].append((name, axis))
        small = _spec_of(self._small)
        sizes = self._signature.sizes
        shared = [key for key in places if len(places[key]) > 1][:_MOST_KEYS]
        plans = [(key, to_one) for to_one in (False, True)[: 1 + broadcasts] for key in shared]
        # The likeliest first: lengths differ, and batches broadcast.
        for key, to_one in sorted(plans, key=lambda plan: (sizes[plan[0]].kind == "batch") != plan[1]):
            size = max(small.sizes[key], 2)
            other = 1 if to_one else size + sizes[key].unit
            spec = replace(small, sizes=small.sizes | {key: size}, draw=1)
            first, *later = places[key]
            for group in [later, [first], *[later[-1:]] * (len(later) > 1)]:
                yield replace(spec, dims={**spec.dims, **dict.fromkeys(group, other)})

    def _long_keys(self) -> list[str]:
        sizes, spec = self._signature.sizes, self._search.base
        keys = [key for key in self._open if not (spec.sums and sizes[key].terms)]
        inner = [key for key in keys if sizes[key].kind in ("plain", "spatial")]
        inner.sort(key=lambda key: (key in self._search.too_large, self._search.was_mended(key)))
        return (inner or keys)[: _MOST_KEYS if self._small.cost < _QUICK_SECONDS else 1]

    def _long(self, key: str) -> Case | None:
        """Return the longest run along one axis that is cheap, with a length that leaves remainders."""
        small, size = _spec_of(self._small), self._signature.sizes[key]
        now = max(small.sizes[key], 1)

        def at(length: int) -> Case | None:
            lengths = dict.fromkeys((length, math.ceil(length / size.unit) * size.unit))
            tries = (rest | {key: n} for rest in self._beside(key, length) for n in lengths)
            return self._first(LONG, (replace(small, sizes=sizes, draw=2) for sizes in tries))

        longer = [length for length in _LENGTHS if length > now] or [2 * now + 1]
        # Much of a short sequence's time goes to reading weights, and does not grow.
        growth = 0.5 if size.kind == "plain" else 1.0
        cheap = [n for n in longer if self._small.cost * (n / now) ** growth <= _LONG_SECONDS]
        found = next(filter(None, map(at, cheap or longer[-1:] * (size.kind != "batch"))), None)
        if found and found.cost < 2 * _QUICK_SECONDS:
            self._roomy = self._roomy or found
        if found and found.cost < _QUICK_SECONDS and _LENGTHS[0] <= _spec_of(found).sizes[key] < _LONGEST:
            return (self._is_small_inside(found) and at(_LONGEST)) or found
        return found

    def _beside(self, key: str, length: int) -> Iterator[Sizes]:
        """Yield the sizes to try with a long axis. Where many would multiply it, they shrink."""
        sizes, search = _spec_of(self._small).sizes, self._search
        plain = [k for k in self._open if k != key and self._signature.sizes[k].kind == "plain"]
        if length * math.prod(sizes[k] for k in plain) > _ROOMY_ELEMENTS:
            yield sizes | {k: min(sizes[k], 2) for k in plain if not search.was_mended(k)}
        yield sizes

    def _is_small_inside(self, case: Case) -> bool:
        """The estimate does not see broadcasts, by which tensors grow as a square or a cube."""
        flow = self._source.flow
        names = [name for name, parents in flow.parents.items() if len(set(parents)) > 1]
        with suppress(RunError):
            sizes = self._source.sizes(case.feed, [name for name in names if name not in flow.containers])
            return sum(sizes.values()) <= _LARGE_ELEMENTS
        return False


def layer_extremes(part: ModelUnderTest, feed: Values, outer: Values) -> dict[str, Values]:
    """Return feeds by their kind, for a part whose inputs beyond `outer` stand for the outputs of layers."""
    random, zeros, large = np.random.default_rng(0), dict(feed), dict(feed)
    for value in part.ir.graph.inputs:
        if value.name in feed and value.name not in outer:
            ordinary, scale = feed[value.name], max([8, *map(abs, bounds_of(value))])
            zeros[value.name] = np.zeros_like(ordinary)
            noise = random.standard_normal(ordinary.shape, np.float32) * scale
            large[value.name] = np.asarray(noise, ordinary.dtype)
    return {_VALUES["zeros"]: zeros, _VALUES["wide"]: large}


def _spec_of(case: Case) -> FeedSpec:
    assert case.spec is not None
    return case.spec
