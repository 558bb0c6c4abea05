"""Range, as `start + delta * position`, and positions in whatever can count."""

from __future__ import annotations

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim_bounds import upper_bound
from onnxfold.passes.common.integer_bounds import integer_bounds
from onnxfold.passes.primitives.speller import Speller, in_float32

_MAX_TABLE = 2**16


def positions(speller: Speller, count: Value) -> Value:
    """Return 0, 1, 2 and so on as int64. `count` has the shape [1], and is not negative."""
    build, known = speller.build, known_elements(count)
    if known and isinstance(known[0], int):
        return build.const(np.arange(known[0], dtype=np.int64))

    def from_table() -> Value | None:
        longest = min(upper_bound(known[0]) if known else np.inf, integer_bounds(count).high)
        if longest > _MAX_TABLE or build.opset < 10:
            return None
        return build.op("Slice", np.arange(int(longest), dtype=np.int64), [0], count)

    def ones() -> Value:
        return speller.first(lambda: build.op("Expand", [1], count), lambda: build.op("Tile", [1], count))

    return speller.first(
        lambda: build.op("Range", build.const(0), build.squeeze(count, [0]), build.const(1)),
        from_table,
        lambda: build.op("CumSum", ones(), build.const(0), exclusive=1),
        lambda: build.squeeze(build.op("NonZero", ones()), [0]),
    )


def spell_range(node: Node, speller: Speller) -> Value:
    build, dtype = speller.build, node.inputs[0].dtype
    start, _, delta = (in_float32(speller, value) for value in node.inputs)
    count = _float_count(node, speller) if dtype in dtypes.FLOATS else _integer_count(node, speller)
    if integer_bounds(count).low < 0:
        count = speller.first(
            lambda: speller.op("Max", count, 0),
            lambda: speller.op("Div", speller.op("Add", count, speller.op("Abs", count)), 2),
        )
    wide = dtypes.INT32 if dtype == dtypes.INT16 else start.dtype
    steps = speller.cast(positions(speller, build.reshape(count, [1])), wide)
    if delta.scalar != 1:
        steps = speller.op("Mul", steps, speller.cast(delta, wide))
    return speller.cast(
        steps if start.scalar == 0 else speller.op("Add", steps, speller.cast(start, wide)), dtype
    )


def _integer_count(node: Node, speller: Speller) -> Value:
    start, limit, delta = (speller.cast(value, dtypes.INT64) for value in node.inputs)
    span = limit if start.scalar == 0 else speller.sub(limit, start)
    if delta.scalar == 1:
        return span
    return speller.op("Div", speller.op("Add", span, speller.sub(delta, speller.sign(delta))), delta)


def _float_count(node: Node, speller: Speller) -> Value:
    """One rounding may add or drop an element, so it is counted in double, as onnxruntime does."""
    start, limit, delta = node.inputs
    if start.scalar == 0 and delta.scalar == 1:
        steps = in_float32(speller, limit)
    else:
        start, limit, delta = (speller.cast(value, dtypes.DOUBLE) for value in node.inputs)
        was_freezing = speller.build.freezing
        speller.build.freeze()
        steps = speller.op("Div", speller.sub(limit, start), delta)
        speller.build.freeze(was_freezing)
    whole = speller.first(
        lambda: speller.op("Ceil", steps), lambda: speller.neg(speller.op("Floor", speller.neg(steps)))
    )
    return speller.cast(whole, dtypes.INT64)
