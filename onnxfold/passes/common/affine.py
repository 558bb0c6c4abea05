"""Per-channel scales and shifts, and how a layer's weights absorb one that follows it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxfold.ir import Array, Dim, Node, Tensor, Value, dtypes
from onnxfold.ir.dim_math import broadcasts_into
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.accessors import is_training, output_channels
from onnxfold.passes.common.weights import (
    can_rewrite,
    cancels_offsets,
    fits,
    largest_offset,
    loses_digits,
    rounds,
)
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

# Below this, float16's steps are too coarse for the largest of a layer's weights.
_SMALLEST_HALF_WEIGHT = 2.0**-12

# Stages weights times a factor, as `scaled_weight` does.
Scaler = Callable[[Value, Array, Builder, int], Value | None]


class Affine(NamedTuple):
    """`y = x * scale + shift`, in float64. The parts broadcast; `affine_of` makes uniform ones scalars."""

    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return bool(self.scale.ndim or float(self.scale) != 1)

    @property
    def shifts(self) -> bool:
        return bool(self.shift.ndim or float(self.shift) != 0)

    @property
    def is_scalar(self) -> bool:
        return not (self.scale.ndim or self.shift.ndim)

    @property
    def varying_axes(self) -> set[int]:
        """The axes along which it varies, counted from the end as negative numbers."""
        return {axis - part.ndim for part in self for axis, size in enumerate(part.shape) if size != 1}

    def mapped(self, change: Callable[[Array], Array]) -> Affine:
        """Rearrange the parts that are not scalars."""
        return affine_of(*(change(part) if part.ndim else part for part in self))

    def along(self, axis: int) -> Affine | None:
        """Return it as vectors, if it varies along no other than this negative axis."""
        if self.is_scalar:
            return self
        return self.mapped(np.ravel) if self.varying_axes <= {axis} else None

    def on_axis(self, axis: int) -> Affine:
        """Undo `along`."""
        return self.mapped(lambda part: part.reshape(-1, *[1] * (-axis - 1)))

    def only_scale(self) -> Affine:
        return Affine(self.scale, np.zeros(()))

    def fits_shape(self, value: Value) -> bool:
        return all(not part.ndim or broadcasts_into(part.shape, value.shape) for part in self)


def batchnorm_affine(bn: Node) -> Affine | None:
    """Return what a BatchNormalization does, shaped like its parameters; None if that is not constant."""
    arrays = [value.array for value in bn.inputs[1:]]
    if is_training(bn) or len({None if a is None else a.shape for a in arrays}) != 1:
        return None
    parameters = [array.astype(np.float64) for array in arrays if array is not None]
    if not parameters:
        return None
    gamma, beta, mean, variance = parameters
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + bn.attr("epsilon"))
        affine = Affine(scale, beta - mean * scale)
    return affine if np.isfinite(affine).all() else None


def absorb_output_affine(
    layer: Node, affine: Affine, build: Builder, max_copy: int = SMALL_BYTES, scaled_by: Scaler | None = None
) -> Value | None:
    """Stage a Conv, ConvTranspose or Gemm that also applies `affine` along axis 1 of its result.

    Weights that others read too are copied only up to `max_copy` bytes.
    """
    weight, bias, channels = layer.inputs[1], layer.input(2), output_channels(layer)
    if channels is None or weight.dtype not in dtypes.FLOATS or (bias is not None and bias.const is None):
        return None
    if not all(part.shape in ((), (1,), (channels,)) for part in affine):
        return None
    scale, shift = (part if part.shape == (channels,) else np.full(channels, part) for part in affine)
    old_bias = None if bias is None else bias.array
    if old_bias is not None and old_bias.shape[1:] == (1,) and old_bias.nbytes * (channels - 1) > SMALL_BYTES:
        return None  # A Gemm's bias for each row would grow to a large matrix.
    if old_bias is not None and layer.attr("beta", 1.0):
        with np.errstate(all="ignore"):
            shift = old_bias.astype(np.float64) * layer.attr("beta", 1.0) * scale + shift
    if not fits(shift, weight.dtype) or (bias is not None and not can_rewrite(bias, max_copy)):
        return None
    if loses_digits(shift, weight.dtype):
        return None
    if rounds(scale) and np.abs(shift).max(initial=0) > largest_offset(weight.dtype):
        return None
    if (scale != 1).any():
        scaled = (scaled_by or scaled_weight)(weight, _spread_over_weight(layer, scale), build, max_copy)
        if scaled is None:
            return None
        weight = scaled
    new_bias = None
    if bias is not None or shift.any():
        new_bias = build.const(shift, weight.dtype, stem=bias.name if bias else "bias")
    changes = {"beta": None} if layer.op == "Gemm" else {}
    return build.like(layer, layer.inputs[0], weight, new_bias, **changes)


def _spread_over_weight(layer: Node, scale: Array) -> Array:
    """Shape one factor for each output channel so that it broadcasts over the weights."""
    shape = layer.inputs[1].static_shape or ()
    window = [1] * (len(shape) - 2)
    if layer.op == "ConvTranspose":  # Its weights are [inputs, outputs of one group, ...].
        group = layer.attr("group")
        return scale.reshape(group, -1).repeat(shape[0] // group, axis=0).reshape(*shape[:2], *window)
    return scale.reshape(-1, 1, *window) if layer.op == "Conv" or layer.attr("transB") else scale


def scaled_weight(weight: Value, factor: Array, build: Builder, max_copy: int = SMALL_BYTES) -> Value | None:
    """Return `weight * factor`, computed in float64; None where that leaves the type's range."""
    tensor = weight.const
    if tensor is None or not can_rewrite(weight, max_copy) or not _scales_safely(tensor, factor):
        return None
    if rounds(factor) and tensor.answer(cancels_offsets):
        return None

    def multiply(array: Array) -> Array:
        if array.dtype == factor.dtype:  # A product of float32s is exact in float64, and so rounds alike.
            return np.multiply(array, factor)
        # Writing into the result spares a float64 copy of the whole tensor.
        return np.multiply(
            array, factor, out=np.empty(array.shape, array.dtype), dtype=np.float64, casting="unsafe"
        )

    return build.derive(multiply, weight)


def _scales_safely(weight: Tensor, factor: Array) -> bool:
    sizes = np.abs(factor)
    if weight.dtype in (dtypes.FLOAT, dtypes.DOUBLE) and ((sizes > 0) & (sizes <= 1)).all():
        return True  # Nothing can overflow, so the weight need not be read.
    if not (weight.all_finite and np.isfinite(factor).all()):
        return False
    if weight.dtype != dtypes.FLOAT16:
        return fits(sizes.max(initial=0) * np.float64(weight.max_abs), weight.dtype)
    largest = np.abs(np.multiply(weight.numpy(), factor, dtype=np.float64)).max(initial=0)
    return fits(largest, weight.dtype) and not 0 < largest < min(_SMALLEST_HALF_WEIGHT, weight.max_abs)


def affine_of(scale: Array | float, shift: Array | float) -> Affine:
    return Affine(collapsed(scale), collapsed(shift))


def collapsed(part: Array | float) -> Array:
    array = np.asarray(part, np.float64)
    if not array.ndim:
        return array
    first = array.item(0)
    if array.size == 1 or (array.item(-1) == first and (array == first).all()):
        return np.asarray(first)
    while array.ndim > 1 and len(array) == 1:
        array = array[0]
    return array


def is_row(value: Value, width: Dim) -> bool:
    """Tell whether a constant holds one number for each of so many columns, and can be a vector."""
    shape = value.static_shape
    return value.const is not None and shape is not None and shape[-1:] == (width,) == (value.const.size,)


def as_vector(row: Value, build: Builder) -> Value:
    """Drop a row's leading axes of size 1: as a Gemm's bias, that form suits every runtime."""
    return row if row.rank == 1 else build.derive(np.ravel, row, shape=(row.static_shape or ())[-1:])
