"""Quantization steps that provably change no bit."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.algebra.definitions import QUANTIZATION
from onnxfold.passes.common.ranges import as_clamp, exact_integers
from onnxfold.passes.common.users import reads_dequantized
from onnxfold.rewrite import Builder, Outcome

_STORED_TYPES = frozenset({dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16})
# Within these, a 16-bit integer times the scale is a normal float32, and divides back to within 0.01.
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-30, 1e30


@QUANTIZATION.rule("QuantizeLinear", exact=True)
def remove_requantization(node: Node, build: Builder) -> Outcome:
    """Quantizing what was just dequantized with the same type, scale and zero point gives it back."""
    source = node.inputs[0].made_by("DequantizeLinear")
    if source is None or source.inputs[0].dtype != node.output.dtype or not _is_plain(node):
        return None
    same = _are_equal(source.inputs[1], node.inputs[1]) and _are_equal(source.input(2), node.input(2))
    if node.inputs[1].scalar is None:
        same = same and all(source.attr(name) == node.attr(name) for name in ("axis", "block_size"))
    return source.inputs[0] if same else None


@QUANTIZATION.rule("QuantizeLinear", exact=True)
def remove_clip_before_saturation(node: Node, build: Builder) -> Outcome:
    """A Relu or Clip goes where the quantizer after it saturates no later."""
    clip = node.inputs[0].sole_producer("Relu", "Clip")
    # Between a DequantizeLinear and this node, the clip is a quantized operator of its own.
    if clip is None or reads_dequantized(clip) or not _is_plain(node):
        return None
    clamp, scale, given = as_clamp(clip), node.inputs[1].scalar, node.input(2)
    zero = 0 if given is None else given.scalar
    if clamp is None or scale is None or zero is None:
        return None
    with np.errstate(over="ignore"):
        low, high = np.array(clamp[1:], np.float32) / np.float32(scale) + zero
    limits = exact_integers(node.output.dtype)
    # The margin keeps clear of ties, where kernels that multiply by a reciprocal may round otherwise.
    if low > limits.low + 0.25 or high < limits.high - 0.25:
        return None
    return build.like(node, clamp.x, *node.inputs[1:])


def _is_plain(quantize: Node) -> bool:
    """Tell whether it divides float32 by a positive constant in float32, and stores integers."""
    x, scale = quantize.inputs[0], quantize.inputs[1].const
    if scale is None or x.dtype != dtypes.FLOAT or scale.dtype != dtypes.FLOAT:
        return False
    if quantize.output.dtype not in _STORED_TYPES or quantize.attr("precision", 0) not in (0, dtypes.FLOAT):
        return False
    return bool(scale.summary.min >= _SMALLEST_SCALE and scale.summary.max <= _LARGEST_SCALE)


def _are_equal(first: Value | None, second: Value | None) -> bool:
    if first is second:
        return True
    numbers = [0 if value is None else value.scalar for value in (first, second)]
    return numbers[0] is not None and numbers[0] == numbers[1]
