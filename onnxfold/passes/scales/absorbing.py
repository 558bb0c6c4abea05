"""How single nodes take a scale and a shift into their own constants."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.accessors import is_padded
from onnxfold.ops.traits import LAYER_NORMS
from onnxfold.passes.common.affine import Affine, absorb_output_affine, scaled_weight
from onnxfold.passes.common.weights import can_rewrite, fits, largest_offset, loses_digits, rounds
from onnxfold.passes.scales.scaling import can_centre_later, is_half, is_tame, largest, limits_of
from onnxfold.rewrite import Builder

LAYERS = ("Conv", "ConvTranspose", "Gemm")
NORMS = LAYER_NORMS | {"BatchNormalization", "InstanceNormalization"}

# A shift this much smaller than a bias is an epsilon, and would round away in their sum.
_SMALLEST_SHIFT, _SMALLEST_HALF_SHIFT = 2.0**-18, 2.0**-6


def into_constant(value: Value, affine: Affine, build: Builder) -> Value | None:
    """Return a constant with the scale and shift applied."""
    if not affine.shifts:
        return scaled_weight(value, affine.scale, build)
    const = value.const
    if const is None or not can_rewrite(value) or _rounds_away(affine, const.max_abs, value.dtype):
        return None
    if not fits(np.asarray(const.max_abs * largest(affine.scale) + largest(affine.shift)), value.dtype):
        return None
    if largest(affine.shift) > largest_offset(value.dtype) and const.uniform != 0:
        return None  # The constant's own digits would round away.
    return build.derive(lambda array: array * affine.scale + affine.shift, value)


def _rounds_away(affine: Affine, beside: float, dtype: int) -> bool:
    """Tell whether the shift is lost in a sum with scaled numbers of this size, or cancels large ones."""
    shift, other = largest(affine.shift), beside * largest(affine.scale)
    smallest = _SMALLEST_HALF_SHIFT if is_half(dtype) else _SMALLEST_SHIFT
    return bool(shift) and (shift < smallest * other or min(shift, other) > limits_of(dtype).centring)


def into_layer_output(layer: Node, affine: Affine, build: Builder) -> Value | None:
    """Stage a Conv, ConvTranspose or Gemm that also applies it to its result."""
    weight, bias = layer.inputs[1], layer.input(2)
    if bias is not None and bias.const is not None and _rounds_away(affine, bias.const.max_abs, bias.dtype):
        return None
    vectors = affine.along(1 - weight.rank) if weight.rank else None
    result = None if vectors is None else absorb_output_affine(layer, vectors, build)
    if result is None and layer.op == "Gemm" and _suits_attribute(affine, weight.dtype) and not affine.shifts:
        factor = float(affine.scale)
        beta = None if bias is None else layer.attr("beta") * factor
        return build.like(layer, *layer.inputs, alpha=layer.attr("alpha") * factor, beta=beta)
    return result


def _suits_attribute(affine: Affine, dtype: int) -> bool:
    """Attributes are single float32 numbers, which would round a double."""
    return affine.is_scalar and dtype != dtypes.DOUBLE


def into_norm_output(norm: Node, affine: Affine, build: Builder) -> Value | None:
    """Stage a normalization whose own scale and bias include it."""
    gamma, beta, rank = norm.inputs[1], norm.input(2), norm.output.rank
    per_channel = norm.op in ("BatchNormalization", "InstanceNormalization")
    vectors = affine.along(1 - rank if per_channel else -1) if rank else None
    if vectors is None or gamma.shape != (norm.output.shape or ())[1 if per_channel else -1 :][:1]:
        return None
    if any(value.name for value in norm.outputs[1:]) or (beta is not None and beta.shape != gamma.shape):
        return None
    if gamma.dtype != norm.output.dtype:
        return None  # Narrower parameters would round what they take in.
    if norm.op == "InstanceNormalization" and affine.shifts and set((norm.output.shape or ())[2:]) == {1}:
        return None  # Runtimes add the bias to `-x / sqrt(epsilon)` first, which rounds its digits away.
    new_gamma = scaled_weight(gamma, vectors.scale, build)
    if beta is None and not affine.shifts:
        return None if new_gamma is None else build.like(norm, norm.inputs[0], new_gamma)
    if new_gamma is None or norm.op == "RMSNormalization":
        return None
    zeros = beta or build.const(np.zeros(gamma.static_shape or ()), gamma.dtype)
    new_beta = into_constant(zeros, vectors, build)
    return (
        None if new_beta is None else build.like(norm, norm.inputs[0], new_gamma, new_beta, *norm.inputs[3:])
    )


def into_layer_input(layer: Node, x: Value, affine: Affine, build: Builder) -> Value | None:
    """Stage a Conv, ConvTranspose or Gemm that reads `x` as if it were scaled and shifted."""
    weight, bias = layer.inputs[1], layer.input(2)
    shape = weight.static_shape
    if weight.const is None or shape is None or len(shape) < 2:
        return None
    vectors = affine.along(-2 if layer.attr("transA") else 1 - len(shape))
    if vectors is None or not can_rewrite(weight):
        return None
    if affine.shifts:
        # Padding stays zero, and at a ConvTranspose's edges fewer inputs meet.
        if layer.op == "ConvTranspose" or (layer.op == "Conv" and is_padded(layer)):
            return None
        if bias is not None and not can_rewrite(bias):
            return None
        if not can_centre_later(affine.shift, weight.const.max_abs * abs(layer.attr("alpha", 1)), x.dtype):
            return None
        total = _response(layer, vectors.shift)
        if bias is not None and bias.array is not None and layer.attr("beta", 1.0):
            if bias.scalar is None and bias.array.shape[-1:] != total.shape:
                return None  # A Gemm's column would grow to a matrix.
            total = total + bias.array.astype(np.float64) * layer.attr("beta", 1.0)
        if not fits(total, weight.dtype) or loses_digits(total, weight.dtype):
            return None
        bias = build.const(total, weight.dtype, stem=bias.name if bias else "bias")
    offset = 0 if bias is None or bias.const is None else bias.const.max_abs
    if rounds(vectors.scale) and offset > largest_offset(x.dtype):
        return None
    scaled = scaled_weight(weight, _over_inputs(layer, vectors.scale), build) if affine.scales else weight
    changes = {"beta": None} if layer.op == "Gemm" and affine.shifts else {}
    return None if scaled is None else build.like(layer, x, scaled, bias, **changes)


def _over_inputs(layer: Node, vector: Array) -> Array:
    """Shape one number for each input channel so that it broadcasts over the weights."""
    shape = layer.inputs[1].static_shape or ()
    window = [1] * (len(shape) - 2)
    if not vector.ndim or layer.attr("transB"):
        return vector
    if layer.op != "Conv":
        return vector.reshape(-1, 1, *window)
    group = layer.attr("group")
    grouped = vector.reshape(group, -1, *window)
    return grouped if group == 1 else grouped.repeat(shape[0] // group, axis=0)


def _response(layer: Node, shift: Array) -> Array:
    """Return what a constant input adds to each output channel."""
    weights = layer.inputs[1].array
    assert weights is not None
    summed = tuple(range(1, weights.ndim)) if layer.op == "Conv" or layer.attr("transB") else (0,)
    with np.errstate(all="ignore"):
        total: Array = (weights * _over_inputs(layer, shift)).sum(summed, np.float64)
    return total * float(layer.attr("alpha", 1.0))


def into_hard_sigmoid_input(node: Node, x: Value, affine: Affine, build: Builder) -> Value | None:
    """Stage a HardSigmoid that reads `x` as if it were scaled and shifted."""
    alpha = node.attr("alpha")
    if not _suits_attribute(affine, x.dtype) or not can_centre_later(affine.shift, abs(alpha), x.dtype):
        return None
    return build.like(
        node, x, alpha=alpha * float(affine.scale), beta=alpha * float(affine.shift) + node.attr("beta")
    )


def clipped(x: Value, low: float, high: float, affine: Affine, build: Builder) -> Value | None:
    """Stage a Clip of `x` to bounds that are scaled and shifted."""
    ends = np.sort(np.array([low, high]) * affine.scale + affine.shift)
    if not build.has("Clip", x.dtype) or not is_tame(Affine(affine.scale, ends), x.dtype):
        return None
    return None if _rounds_away(affine, max(-low, high), x.dtype) else build.clip(x, *ends.tolist())
