"""Write updates to places along one axis, without a scatter. Of several for one place, the last wins."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.infer.elements import RANGES
from onnxfold.ir import Array, Dim, Value, dtypes
from onnxfold.passes.primitives.progressions import positions
from onnxfold.passes.primitives.sizes import along, axis_size, shape_of
from onnxfold.passes.primitives.speller import NoSpellingError, Speller
from onnxfold.rewrite import END
from onnxfold.tuples import NamedTuple

# For each reduction, the operator that combines two tensors and the one that combines an axis.
REDUCTIONS = {
    "add": ("Add", "ReduceSum"),
    "mul": ("Mul", "ReduceProd"),
    "max": ("Max", "ReduceMax"),
    "min": ("Min", "ReduceMin"),
}
_MAX_ROUNDS = 64  # Updates of one place that are applied one after another.
_FEW_PAIRS, _MAX_PAIRS = 2**16, 2**26  # Of a place and an update, where each is compared with each.


class Writes(NamedTuple):
    """`places` are int64, shaped like the updates or one column beside them. -1 writes nothing."""

    data: Value
    axis: int
    places: Value
    updates: Value
    reduction: str


def at_constant_places(
    speller: Speller, data: Value, axis: int, places: Array, updates: Value, reduction: str
) -> Value:
    """One place for each position of the updates along the axis, whose size is fixed."""
    build, size, count = speller.build, (data.shape or ())[axis], len(places)
    assert isinstance(size, int)
    if not count:
        return data
    if reduction == "none":
        last = np.full(size, -1)
        np.maximum.at(last, places, np.arange(count))
        if last.min() >= 0:
            return build.op("Gather", updates, last, axis=axis)
        sources = np.where(last < 0, np.arange(size), size + last)
        return build.op("Gather", build.concat([data, updates], axis), sources, axis=axis)
    order = np.argsort(places, kind="stable")
    turns = np.empty(count, np.int64)
    turns[order] = np.arange(count) - np.searchsorted(places[order], places[order])
    if turns.max() >= _MAX_ROUNDS:
        raise NoSpellingError(f"it updates one place over {_MAX_ROUNDS} times")
    for turn in range(turns.max() + 1):
        chosen = np.flatnonzero(turns == turn)
        terms = updates if len(chosen) == count else build.op("Gather", updates, chosen, axis=axis)
        combined = _combined(speller, reduction, build.op("Gather", data, places[chosen], axis=axis), terms)
        data = at_constant_places(speller, data, axis, places[chosen], combined, "none")
    return data


def _combined(speller: Speller, reduction: str, a: Value, b: Value) -> Value:
    op = REDUCTIONS[reduction][0]
    return speller.extreme(op, a, b) if op in ("Max", "Min") else speller.op(op, a, b)


def at_computed_places(speller: Speller, writes: Writes) -> Value:
    if writes.reduction != "none":
        return _reduced(speller, writes)
    build, (data, axis, places, updates, _) = speller.build, writes
    sizes = [(data.shape or ())[axis], *(places.shape or ())]
    is_small = all(isinstance(size, int) for size in sizes) and _fixed_part(sizes) <= _FEW_PAIRS
    ways = [lambda: _sources_by_sorting(speller, writes), lambda: _sources_by_comparing(speller, writes)]
    sources, joined = speller.first(*ways[:: -1 if is_small else 1]), build.concat([data, updates], axis)
    if places.rank == 2 and axis == 0 and (places.shape or ())[1] == 1:
        return build.op("Gather", joined, build.squeeze(sources, [1]))
    return build.op("GatherElements", joined, sources, axis=axis)


def _fixed_part(sizes: list[Dim]) -> int:
    return math.prod(size for size in sizes if isinstance(size, int))


def _line(speller: Speller, x: Value, axis: int) -> Value:
    return positions(speller, axis_size(speller.build, x, axis))


def _hits(speller: Speller, writes: Writes, spread: Value) -> Value:
    """Compare each place, along the axis, with each update, along a new axis after it."""
    build, (data, axis, places, _, _) = speller.build, writes
    sizes = [(data.shape or ())[axis], *(spread.shape or ())]
    if _fixed_part(sizes) > _MAX_PAIRS:
        raise NoSpellingError(f"it would compare over {_MAX_PAIRS:,} pairs of a place and an update")
    own = along(build, _line(speller, data, axis), axis, (data.rank or 0) + 1)
    return build.op("Equal", own, build.unsqueeze(places, [axis]))


def _sources_by_comparing(speller: Speller, writes: Writes) -> Value:
    """Return where each element lies in the data and the updates, joined along the axis."""
    build, (data, axis, places, _, _) = speller.build, writes
    rank, size = data.rank or 0, axis_size(build, data, axis)
    numbers = along(build, speller.op("Add", _line(speller, places, axis), size), axis + 1, rank + 1)
    found = speller.op("Mul", speller.cast(_hits(speller, writes, places), dtypes.INT64), numbers)
    # An element's own position is the lowest source, and the only one where there are no updates.
    own = build.unsqueeze(_own_positions(speller, writes), [axis + 1])
    sources = build.concat([own, found], axis + 1)

    def in_type(dtype: int) -> Value:
        return speller.cast(
            build.reduce("ReduceMax", speller.cast(sources, dtype), [axis + 1], False), dtypes.INT64
        )

    return speller.first(lambda: in_type(dtypes.INT64), lambda: in_type(dtypes.DOUBLE))


def _own_positions(speller: Speller, writes: Writes) -> Value:
    build, (data, axis, places, _, _) = speller.build, writes
    rank = data.rank or 0
    shape = shape_of(build, [[(data if each == axis else places, each)] for each in range(rank)])
    return build.op("Expand", along(build, _line(speller, data, axis), axis, rank), shape)


def _sources_by_sorting(speller: Speller, writes: Writes) -> Value:
    """Sort the updates' places and then the data's own. Just before each own place lies its last update."""
    build, (data, axis, places, _, _) = speller.build, writes
    if build.opset < 11:
        raise NoSpellingError("it needs the TopK of opset 11")
    rank, own = data.rank or 0, _own_positions(speller, writes)
    # A lowest key in front gives each a predecessor, and keeps TopK from an empty axis.
    keys = build.pad(build.concat([places, own], axis), [int(i == axis) for i in range(2 * rank)], -1)
    length, count = axis_size(build, keys, axis), axis_size(build, places, axis)

    def order_of(x: Value) -> list[Value]:
        return build.ops("TopK", x, length, outputs=2, axis=axis, largest=0)  # Ties keep their order.

    ordered, order = order_of(keys)
    own_ranks = build.op("Slice", order_of(order)[1], speller.op("Add", count, 1), [END], [axis])
    before = speller.op("Add", own_ranks, -1)
    is_written = build.op("Equal", build.op("GatherElements", ordered, before, axis=axis), own)
    offset = speller.op("Add", axis_size(build, data, axis), -1)
    return build.op(
        "Where",
        is_written,
        speller.op("Add", build.op("GatherElements", order, before, axis=axis), offset),
        own,
    )


def _reduced(speller: Speller, writes: Writes) -> Value:
    """A product with a one-hot matrix would be shorter, but would spread one NaN or Inf to every place."""
    build, (data, axis, _, updates, reduction) = speller.build, writes
    if data.dtype == dtypes.BOOL:
        raise NoSpellingError("it reduces booleans")
    lowest, highest = RANGES.get(data.dtype, (-math.inf, math.inf))
    neutral = {"add": 0, "mul": 1, "max": lowest, "min": highest}[reduction]
    terms = speller.op("Where", _hits(speller, writes, updates), build.unsqueeze(updates, [axis]), neutral)
    return _combined(
        speller, reduction, data, build.reduce(REDUCTIONS[reduction][1], terms, [axis + 1], False)
    )
