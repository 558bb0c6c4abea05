"""Quantize and dequantize constants with onnxruntime's arithmetic. Large ones are computed at export."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.passes.lower.common import count_growth
from onnxfold.passes.lower.quantization import (
    Spread,
    dequantized_type,
    division_type,
    integer_range,
    integer_type,
)
from onnxfold.rewrite import Builder


def quantized_weight(node: Node, spread: Spread, build: Builder) -> Value | str:
    precision, ends = dtypes.to_numpy(division_type(node)), integer_range(integer_type(node))
    assert ends is not None

    def quantize(x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        quotient = x.astype(precision) / spread.over(scale, x.shape).astype(precision)
        levels = np.rint(quotient.astype(np.promote_types(precision, np.float32)))
        if zero_point is not None:
            levels = levels + spread.over(zero_point, x.shape).astype(np.float32)
        # fmax sends NaN to the lowest level, as onnxruntime does.
        return np.asarray(np.fmin(np.fmax(levels, ends[0]), ends[1]), np.int32)

    return _misfit(node, spread) or _counted(
        node, build.derive(quantize, *_operands(node), dtype=integer_type(node)), build
    )


def dequantized_weight(node: Node, spread: Spread, build: Builder) -> Value | str:
    exact = np.int32 if integer_type(node) == dtypes.INT32 else np.float32

    def dequantize(x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        levels = x.astype(exact)
        if zero_point is not None:
            levels -= spread.over(zero_point, x.shape).astype(exact)
        levels = levels.astype(np.float32, copy=False)
        levels *= spread.over(scale, x.shape).astype(np.float32)
        return levels

    return _misfit(node, spread) or _counted(
        node, build.derive(dequantize, *_operands(node), dtype=dequantized_type(node)), build
    )


def _operands(node: Node) -> list[Value]:
    return [value for value in node.inputs if value.name]


def _misfit(node: Node, spread: Spread) -> str | None:
    """Check the shapes now, since a deferred computation would fail only while the file is written."""
    x, *parameters = [value.const for value in node.inputs if value.const is not None]
    wanted: list[int] = []
    if spread.axis is not None:
        size = x.shape[spread.axis]
        wanted = list(x.shape) if spread.block else [size]
        wanted[spread.axis if spread.block else 0] = -(-size // (spread.block or 1))
    if all(tensor.size == 1 or list(tensor.shape) == wanted for tensor in parameters):
        return None
    return "the shape of its scale or zero point does not suit its input"


def _counted(node: Node, result: Value, build: Builder) -> Value:
    assert result.const is not None
    freed = sum(v.const.nbytes for v in node.inputs if v.const is not None and len(v.uses) == 1)
    count_growth(build.context, "lower-qdq stores quantized weights as floats", result.const.nbytes - freed)
    return result
