"""ReduceMax and ReduceMin: as each other, as a tournament of Max or Min, or as a TopK."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.infer.elements import RANGES
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.accessors import from_front
from onnxfold.passes.primitives.speller import NoSpellingError, Speller, known_rank


def spell_extreme(node: Node, speller: Speller) -> Value:
    build, x, given = speller.build, node.inputs[0], node.ints("axes", 1)
    if given is None:
        raise NoSpellingError("its axes are not constant")
    if not given and node.attr("noop_with_empty_axes"):
        return x
    known_rank(x)
    if (axes := from_front(given or range(x.rank or 0), x.rank)) is None:
        raise NoSpellingError("its axes are not valid")
    is_max, keeps = node.op == "ReduceMax", bool(node.attr("keepdims"))
    if x.dtype in RANGES and dtypes.bits(x.dtype) < 32:
        x = speller.cast(x, dtypes.INT32)
    if not axes:
        return node.inputs[0]
    ends = RANGES.get(node.inputs[0].dtype, (-math.inf, math.inf))

    def by_the_other() -> Value | None:
        if x.dtype != node.inputs[0].dtype and not all(is_nonzero((x.shape or ())[axis]) for axis in axes):
            return None  # Of nothing, it would give the end of the wider type.
        other = "ReduceMin" if is_max else "ReduceMax"
        return _mirrored(speller, build.reduce(other, _mirrored(speller, x), axes, keeps))

    def axis_by_axis() -> Value:
        result = x
        for axis in axes:
            result = _along_one_axis(speller, result, axis, is_max, ends[not is_max])
        return result if keeps else build.squeeze(result, axes)

    return speller.cast(speller.first(by_the_other, axis_by_axis), node.inputs[0].dtype)


def _mirrored(speller: Speller, x: Value) -> Value:
    """Reverse the order of a type's numbers. The lowest integer has no negative."""
    return speller.neg(x) if x.dtype in dtypes.FLOATS else speller.sub(sum(RANGES[x.dtype]), x)


def _along_one_axis(speller: Speller, x: Value, axis: int, is_max: bool, of_nothing: float) -> Value:
    build, size = speller.build, (x.shape or ())[axis]

    def tournament() -> Value | None:
        if not isinstance(size, int) or not size:
            return None
        left, result = size, x
        while left > 1:
            half = (left + 1) // 2  # Of an odd number, the middle one meets itself.
            first, last = (build.slice(result, [start], [start + half], [axis]) for start in (0, left - half))
            left, result = half, speller.extreme("Max" if is_max else "Min", first, last)
        return result

    def by_top_k() -> Value:
        if build.opset < 11:
            raise NoSpellingError("an axis of no fixed size needs the Pad and TopK of opset 11")
        padded = x
        if not is_nonzero(size):
            amounts = np.zeros(2 * (x.rank or 0), np.int64)
            amounts[axis] = 1
            padded = build.pad(x, amounts.tolist(), of_nothing)
        return build.ops("TopK", padded, [1], outputs=2, axis=axis, largest=int(is_max))[0]

    return speller.first(tournament, by_top_k)
