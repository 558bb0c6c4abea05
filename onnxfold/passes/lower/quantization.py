"""Read a QuantizeLinear or DequantizeLinear: its integer type, and how its parameters spread."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.traits import DEQUANTIZE


@dataclass(frozen=True)
class Spread:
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


def is_single(value: Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def spread_of(node: Node) -> Spread | str:
    """Return how the scale and the zero point lie over the input, or why that cannot be told."""
    x, scale = node.inputs[:2]
    if is_single(scale) or (node.op in ("QuantizeLinear", "DequantizeLinear") and node.version < 13):
        return Spread()
    block, axis = node.attr("block_size", 0), node.attr("axis", 1)
    rank = scale.rank if block and x.rank is None else x.rank
    if (scale.rank is None and not block) or (rank is None and axis >= 0):
        return "the rank of its input or its scale is not known"
    if (rank is not None and not -rank <= axis < rank) or scale.rank not in (None, rank if block else 1):
        return "its scale does not suit its axis and block_size"
    return Spread(axis - rank if axis >= 0 and rank else axis, block)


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
