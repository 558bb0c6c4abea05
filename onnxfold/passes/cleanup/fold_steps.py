"""Scale a Conv's quantized weights by changing the step of each channel. No weight is rounded anew."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.rewrite import Builder

_STORED_TYPES = (dtypes.INT8, dtypes.UINT8)
# Within these, a multiple of the step is a normal float32, and divides back to its integer.
_SMALLEST_STEP, _LARGEST_STEP = 1e-30, 1e30


def scaled_steps(weight: Value, factor: Array, build: Builder, max_copy: int) -> Value | None:
    """Return `weight * factor` for a DequantizeLinear's result, with one factor for each output channel.

    A step stays positive, so a negative factor mirrors the integers about the zero point, if they then fit.
    """
    dequantize = weight.sole_producer("DequantizeLinear")
    if dequantize is None or weight.dtype != dtypes.FLOAT or (grid := _grid(dequantize, factor)) is None:
        return None
    stored, given_zero = dequantize.inputs[0], dequantize.input(2)
    steps = (grid[0] * np.abs(factor)).astype(np.float32)
    if stored.dtype not in _STORED_TYPES or not ((steps >= _SMALLEST_STEP) & (steps <= _LARGEST_STEP)).all():
        return None
    zero, limits = grid[1], np.iinfo(dtypes.to_numpy(stored.dtype))
    scale = build.const(steps.reshape(-1), stem=dequantize.inputs[1].name)
    if stored.const is not None and (factor > 0).all():
        return build.like(dequantize, stored, scale, given_zero)
    quantize = stored.sole_producer("QuantizeLinear")
    source = stored if quantize is None else quantize.inputs[0]
    if source.const is None or not can_rewrite(source, max_copy):
        return None
    if quantize is not None and not _has_grid(quantize, grid, factor):
        return None

    def levels(array: Array) -> Array:
        """Return the new integers, less the zero point."""
        with np.errstate(over="ignore"):
            integers = (
                array
                if quantize is None
                else np.clip(np.rint(array / grid[0]) + zero, limits.min, limits.max)
            )
        return np.where(factor < 0, zero - integers, integers - zero)

    mirrored = levels(source.const.numpy()) + zero
    if not ((mirrored >= limits.min) & (mirrored <= limits.max)).all():
        return None
    if quantize is None:
        return build.like(
            dequantize, build.derive(lambda array: levels(array) + zero, source), scale, given_zero
        )
    # The pair stays, as tools for quantization-aware training expect. Its input now lies on the grid.
    floats = build.derive(lambda array: levels(array) * steps, source)
    return build.like(dequantize, build.like(quantize, floats, scale, quantize.input(2)), scale, given_zero)


def _grid(node: Node, factor: Array) -> tuple[Array, Array] | None:
    """Return the steps and zero points, shaped like the factor, if each output channel has its own."""
    steps, zero = node.inputs[1].array, node.input(2)
    if steps is None or steps.shape != factor.shape[:1] or steps.dtype != np.float32 or not (steps > 0).all():
        return None
    if node.attr("axis") not in (0, -factor.ndim) or node.attr("block_size"):
        return None
    zeros = np.zeros(steps.shape) if zero is None else zero.array
    if zeros is None or zeros.shape != steps.shape:
        return None
    return steps.reshape(factor.shape), zeros.astype(np.float32).reshape(factor.shape)


def _has_grid(quantize: Node, grid: tuple[Array, Array], factor: Array) -> bool:
    own = _grid(quantize, factor)
    if own is None or quantize.inputs[0].dtype != dtypes.FLOAT:
        return False
    return quantize.attr("precision", 0) in (0, dtypes.FLOAT) and np.array_equal(own, grid)
