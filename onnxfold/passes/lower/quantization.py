"""Read a QuantizeLinear or DequantizeLinear, and apply it to constants with the runtime's arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.traits import DEQUANTIZE
from onnxfold.passes.common.matching import is_single
from onnxfold.passes.lower.common import count_growth
from onnxfold.rewrite import Builder


@dataclass(frozen=True)
class Granularity:
    """`axis` is None for one scale in all; else it counts from the back. `block` is 0 without blocks."""

    axis: int | None = None
    block: int = 0

    def over(self, parameter: Array, shape: tuple[int, ...]) -> Array:
        """Shape a scale or a zero point so that it broadcasts over a tensor of this shape."""
        if self.axis is None or parameter.size == 1:
            return parameter.reshape(())
        if self.block:
            return parameter.take(np.arange(shape[self.axis]) // self.block, self.axis)
        return parameter.reshape(-1, *[1] * (-1 - self.axis))


def grain_of(node: Node) -> Granularity | str:
    """Return how the scale and the zero point lie over the input, or why that cannot be told."""
    x, scale = node.inputs[:2]
    if is_single(scale) or (node.op in ("QuantizeLinear", "DequantizeLinear") and node.version < 13):
        return Granularity()
    block, axis = node.attr("block_size", 0), node.attr("axis", 1)
    rank = scale.rank if block and x.rank is None else x.rank
    if (scale.rank is None and not block) or (rank is None and axis >= 0):
        return "the rank of its input or its scale is not known"
    if (rank is not None and not -rank <= axis < rank) or scale.rank not in (None, rank if block else 1):
        return "its scale does not suit its axis and block_size"
    return Granularity(axis - rank if axis >= 0 and rank else axis, block)


def integer_type(node: Node) -> int:
    """Return the type on the quantized side; 0 if it is not known."""
    zero_point = node.input(2)
    if node.op in DEQUANTIZE:
        return node.inputs[0].dtype or (zero_point.dtype if zero_point else 0)
    return zero_point.dtype if zero_point else int(node.attr("output_dtype", 0)) or dtypes.UINT8


def integer_range(dtype: int) -> tuple[int, int] | None:
    """Return the ends of an integer type, packed ones too; None for any other type."""
    name = dtypes.name(dtype)
    if name.startswith("uint"):
        return 0, 2 ** dtypes.bits(dtype) - 1
    half = 2 ** (dtypes.bits(dtype) - 1) if name.startswith("int") else 0
    return (-half, half - 1) if half else None


def division_type(quantize: Node) -> int:
    """Return the type in which onnxruntime divides: float32, until opset 23 lets the node choose."""
    chosen = quantize.attr("precision")
    if chosen is None:
        return dtypes.FLOAT
    chosen = chosen or quantize.inputs[1].dtype
    return int(chosen) if chosen in dtypes.FLOATS else dtypes.FLOAT


def dequantized_type(dequantize: Node) -> int:
    return int(dequantize.attr("output_dtype", 0)) or dequantize.inputs[1].dtype


def quantized_weight(node: Node, grain: Granularity, build: Builder) -> Value | str:
    precision, ends = dtypes.to_numpy(division_type(node)), integer_range(integer_type(node))
    assert ends is not None

    def quantize(x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        quotient = x.astype(precision) / grain.over(scale, x.shape).astype(precision)
        levels = np.rint(quotient.astype(np.promote_types(precision, np.float32)))
        if zero_point is not None:
            levels = levels + grain.over(zero_point, x.shape).astype(np.float32)
        # fmax sends NaN to the lowest level, as onnxruntime does.
        return np.asarray(np.fmin(np.fmax(levels, ends[0]), ends[1]), np.int32)

    return _misfit(node, grain) or _counted(
        node, build.derive(quantize, *_operands(node), dtype=integer_type(node)), build
    )


def dequantized_weight(node: Node, grain: Granularity, build: Builder) -> Value | str:
    exact = np.int32 if integer_type(node) == dtypes.INT32 else np.float32

    def dequantize(x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        levels = x.astype(exact)
        if zero_point is not None:
            levels -= grain.over(zero_point, x.shape).astype(exact)
        levels = levels.astype(np.float32, copy=False)
        levels *= grain.over(scale, x.shape).astype(np.float32)
        return levels

    return _misfit(node, grain) or _counted(
        node, build.derive(dequantize, *_operands(node), dtype=dequantized_type(node)), build
    )


def _operands(node: Node) -> list[Value]:
    return [value for value in node.inputs if value.name]


def _misfit(node: Node, grain: Granularity) -> str | None:
    """Check the shapes now, since a deferred computation would fail only while the file is written."""
    x, *parameters = [value.const for value in node.inputs if value.const is not None]
    wanted: list[int] = []
    if grain.axis is not None:
        size = x.shape[grain.axis]
        wanted = list(x.shape) if grain.block else [size]
        wanted[grain.axis if grain.block else 0] = -(-size // (grain.block or 1))
    if all(tensor.size == 1 or list(tensor.shape) == wanted for tensor in parameters):
        return None
    return "the shape of its scale or zero point does not suit its input"


def _counted(node: Node, result: Value, build: Builder) -> Value:
    assert result.const is not None
    freed = sum(v.const.nbytes for v in node.inputs if v.const is not None and len(v.uses) == 1)
    count_growth(build.context, "lower-qdq stores quantized weights as floats", result.const.nbytes - freed)
    return result
