"""Three lowerings of a BatchNormalization that no layer absorbs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfold.infer.reshape_target import constant_target
from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.accessors import is_training
from onnxfold.passes.common.affine import batchnorm_affine
from onnxfold.passes.common.weights import fits
from onnxfold.passes.lower.common import arranged, converted, why_no_conv
from onnxfold.rewrite import Builder, Outcome, Pass, Phase, define_pass

_TRAINING = "it is in training mode, where it uses the statistics of the batch"
# With a shift this many times the size of the result, 16-bit floats would lose the result in rounding.
_MAX_CANCELLATION = 8


@dataclass(frozen=True)
class DepthwiseOptions:
    nonempty: bool = field(
        default=False,
        metadata={"help": "Promise that no axis after the channels is ever 0, to save a Slice."},
    )


def _lowering(name: str, summary: str, options: type | None = None) -> Pass:
    return define_pass(
        name, Phase.LOWER, summary, default=False, options=options, removes=("BatchNormalization",)
    )


TO_ARITHMETIC = _lowering("lower-batchnorm", "Replace BatchNormalization with one Mul and one Add.")
TO_CONV = _lowering(
    "batchnorm-to-conv", "Replace BatchNormalization with a depthwise 1x1 Conv.", DepthwiseOptions
)
TO_4D = _lowering("batchnorm-4d", "Run BatchNormalization of fewer than four dims on a 4-D view.")


@TO_ARITHMETIC.rule("BatchNormalization")
def batchnorm_to_mul_add(bn: Node, build: Builder) -> Outcome:
    """The statistics become a scale and a shift that broadcast over the input."""
    if reason := _obstacle(bn):
        return reason
    x = bn.inputs[0]
    scale, shift = (_broadcasting(part, bn, build) for part in _scale_and_shift(bn, build))
    return build.cast(build.op("Add", build.op("Mul", build.cast(x, scale.dtype), scale), shift), x.dtype)


@TO_CONV.rule("BatchNormalization")
def batchnorm_to_depthwise_conv(bn: Node, build: Builder) -> Outcome:
    """The scale becomes the filters and the shift the bias, on a 4-D view of the input."""
    x = bn.inputs[0]
    if reason := _obstacle(bn) or why_no_conv(build, x.dtype):
        return reason
    assert x.shape is not None
    per_activation = _is_per_activation(bn)
    sizes = _channel_sizes(bn, len(x.shape) - 1 if per_activation else 1)
    if sizes is None:
        return "its number of channels is not known"
    channels = math.prod(sizes)
    scale, shift = _scale_and_shift(bn, build)
    view = build.cast(x, scale.dtype)
    back: list[int] | None = None
    if per_activation:
        view, back = build.op("Flatten", view, axis=1), [0, *sizes]
    elif len(x.shape) > 4:
        merged = (*x.shape[:3], math.prod(x.shape[3:]))
        there, back = constant_target(x.shape, merged), constant_target(merged, x.shape)
        # Where no constant spells the view, the Conv keeps the input's rank.
        view, back = (view, None) if there is None or back is None else (build.reshape(view, there), back)
    added = range(view.rank or 0, 4)
    window = [1] * (max(view.rank or 0, 4) - 2)
    filters, bias = _reshaped(scale, [channels, 1, *window], build), _reshaped(shift, [channels], build)
    y = _depthwise(build, build.unsqueeze(view, added), filters, bias, group=channels, kernel_shape=window)
    return build.cast(build.squeeze(y, added) if back is None else build.reshape(y, back), x.dtype)


def _depthwise(build: Builder, x: Value, filters: Value, bias: Value, **attributes: Any) -> Value:
    """An axis that may be empty is padded and cut, where Conv would refuse it."""
    sizes = (x.shape or ())[2:]
    padded = [axis for axis, size in enumerate(sizes, 2) if not is_nonzero(size)]
    is_safe = build.context.options(DepthwiseOptions).nonempty or not build.target.has_quirk(
        "conv-empty-image"
    )
    if not padded or is_safe:
        return build.op("Conv", x, filters, bias, **attributes)
    pads = [0] * len(sizes) + [int(axis in padded) for axis in range(2, 2 + len(sizes))]
    build.freeze()
    y = build.op("Conv", x, filters, bias, pads=pads, **attributes)
    y = build.slice(y, [0] * len(padded), [-1] * len(padded), padded)
    build.freeze(False)
    return y


@TO_4D.rule("BatchNormalization")
def batchnorm_on_4d_view(bn: Node, build: Builder) -> Outcome:
    """The input gains axes of size 1 up to four, and the result loses them again."""
    x, *parameters = bn.inputs
    if x.rank in (4, 5):
        return None
    if reason := _obstacle(bn):
        return reason
    assert x.rank is not None
    if x.rank > 5:
        return f"its input has {x.rank} dims, and only fewer than four are padded"
    added = range(x.rank, 4)
    if _is_per_activation(bn):
        parameters = [_broadcasting(part, bn, build) for part in parameters]
        parameters = [arranged(build, part, [0, 1, None], 2) for part in parameters]
    view = build.unsqueeze(x, added)
    # Frozen, or the rules that move work across a change of shape would take the view away.
    build.freeze()
    y = build.like(bn, view, *parameters, **({} if _is_per_activation(bn) else {"spatial": None}))
    build.freeze(False)
    return build.squeeze(y, added)


def _obstacle(bn: Node) -> str | None:
    if is_training(bn):
        return _TRAINING
    if not bn.inputs[0].rank or not all(value.dtype for value in bn.inputs):
        return "the rank or the type of its input is not known"
    if (
        _is_per_activation(bn)
        and bn.inputs[1].rank == 1
        and _channel_sizes(bn, bn.inputs[0].rank - 1) is None
    ):
        return "its statistics are for each activation, and their shape is not known"
    return None


def _is_per_activation(bn: Node) -> bool:
    """Some exporters wrote `spatial=0` beside statistics for each channel, so the shapes decide."""
    x, gamma = bn.inputs[:2]
    if bn.attr("spatial", 1) or x.shape is None or len(x.shape) <= 2:
        return False
    return gamma.shape != x.shape[1:2]


def _channel_sizes(bn: Node, count: int) -> tuple[int, ...] | None:
    """Return the sizes of the axes after the batch that the statistics cover."""
    shapes = [(bn.inputs[0].shape or ())[1 : 1 + count], *[value.shape or () for value in bn.inputs[1:]]]
    for shape in shapes:
        sizes = tuple(size for size in shape if isinstance(size, int))
        if len(sizes) == len(shape) == count:
            return sizes
    return None


def _broadcasting(part: Value, bn: Node, build: Builder) -> Value:
    """Shape a parameter so that it broadcasts over the input."""
    rank = bn.inputs[0].rank or 0
    if not _is_per_activation(bn):
        return arranged(build, part, [0, *[None] * (rank - 2)], 1)
    return _reshaped(part, _channel_sizes(bn, rank - 1) or (), build) if part.rank == 1 else part


def _reshaped(value: Value, shape: Sequence[int], build: Builder) -> Value:
    if value.const is not None and value.const.size == math.prod(shape):
        return build.derive(lambda x: x.reshape(shape), value, shape=shape)
    return value if value.shape == tuple(shape) else build.reshape(value, shape)


def _scale_and_shift(bn: Node, build: Builder) -> tuple[Value, Value]:
    """Return both, shaped like the statistics: in the input's type, or in float32 if that is too coarse."""
    x, gamma, beta, *_ = bn.inputs
    wide = dtypes.DOUBLE if x.dtype == dtypes.DOUBLE else dtypes.FLOAT
    affine = batchnorm_affine(bn)
    if affine is not None and all(fits(part, wide) for part in affine):
        dtype = x.dtype if _suits_half(bn, *affine) else wide
        return build.const(affine.scale, dtype, gamma.name), build.const(affine.shift, dtype, beta.name)
    op = build.op
    gamma, beta, mean, variance = (converted(build, value, wide) for value in bn.inputs[1:])
    scale = op("Div", gamma, op("Sqrt", op("Add", variance, build.const(bn.attr("epsilon"), wide))))
    return scale, op("Sub", beta, op("Mul", mean, scale))


def _suits_half(bn: Node, scale: Array, shift: Array) -> bool:
    gamma, beta = (np.abs(np.asarray(value.array, np.float64)) for value in bn.inputs[1:3])
    in_range = fits(scale, dtypes.FLOAT16) and fits(shift, dtypes.FLOAT16)
    precise = (np.abs(scale) >= np.finfo(np.float16).tiny) | (scale == 0)
    return in_range and bool((precise & (np.abs(shift) <= _MAX_CANCELLATION * (gamma + beta))).all())
