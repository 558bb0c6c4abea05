"""What the passes of `--tune` and `--shrink` work on, with near misses. Only `--tuning` draws on these."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from scripts.random_graphs.maker import LEARNED, Dim, Maker, Motif, Tensor, need
from scripts.random_graphs.motifs_fusion import spelt_gelu

MOTIFS: list[Motif] = [spelt_gelu]
# The thresholds are lowered, since these graphs are too small to gain.
PASS_OPTIONS: dict[str, list[dict[str, Any]]] = {
    "unsigned-activations": [{}, {"weights": True}],
    "dft-to-gemm": [{}],
    "respell-gelu": [{}],
    "conv-before-resize": [{}],
    "conv-to-gemm": [{}, {"max-positions": 0}, {"max-positions": 2, "pointwise": True}],
    "winograd-conv": [{"min-saving": 0}],
    "conv-to-2d": [{}, {"min-taps": 2}],
    "pad-channels": [{"multiple": 2}, {"multiple": 4}, {}],
}


def random_options(seed: int) -> dict[str, Any]:
    """Leave some passes out, since the first that takes a Conv hides it from the others."""
    dice = random.Random(f"options {seed}")
    passes = {name: dice.choice(choices) for name, choices in PASS_OPTIONS.items() if dice.random() < 0.6}
    return {"enable": list(passes), "passes": passes, "shrink": dice.random() < 0.6}


def _motif(function: Motif) -> Motif:
    MOTIFS.append(function)
    return function


def _lengthened(make: Maker, x: Tensor, axis: int) -> Tensor:
    parts = [x, make.op("Sin" if make.chance(0.1) else "Neg", x), make.similar(x), x][: make.pick([2, 3, 4])]
    size = x.shape[axis]
    shape = x.resized(axis, size * len(parts) if isinstance(size, int) else make.fresh("d"))
    return make.op("Concat", *parts, axis=axis, shape=shape)


def _as_image(make: Maker, x: Tensor) -> Tensor:
    """Return a signal, a row, a column or an image."""
    need(x.rank >= 2)
    for _ in range(make.pick([0, 0, 1]) + (x.rank == 2) if x.rank < 4 else 0):
        axis = make.pick(range(1 if x.rank == 2 or isinstance(x.shape[1], str) else 2, x.rank + 1))
        x = make.track(make.with_axes("Unsqueeze", x, [axis]), (*x.shape[:axis], 1, *x.shape[axis:]))
    if isinstance(x.shape[1], str):
        order = [0, x.rank - 1, *range(1, x.rank - 1)]
        x = make.op("Transpose", x, perm=order, shape=[x.shape[axis] for axis in order])
    need(x.size(1) > 0)
    return x


def _conv(
    make: Maker, x: Tensor, filters: int, kernel: list[int], group: int = 1, **attributes: Any
) -> Tensor:
    """The result's spatial sizes are left open, unless the kernel is a point."""
    shape = (filters, x.size(1) // group, *kernel)
    if make.chance(0.1):
        weight = make.const(make.numbers.integers(-2, 3, shape))
    else:
        weight = make.weight(*shape, scale=math.prod(shape[1:]) ** -0.5)
    bias = [make.weight(filters)] if make.chance(0.7) else []
    sizes = [make.fresh("d") for _ in kernel] if attributes or max(kernel) > 1 else x.shape[2:]
    return make.op("Conv", x, weight, *bias, group=group, shape=[x.shape[0], filters, *sizes], **attributes)


@_motif
@_motif
@_motif
def conv_with_any_window(make: Maker, x: Tensor) -> Tensor:
    x = _as_image(make, x)
    if make.chance():
        x = _lengthened(make, x, make.pick(range(2, x.rank)))
    is_idle = [size == 1 and make.chance(0.85) for size in x.shape[2:]]
    kernel = [1 if idle else make.pick([1, 2, 3, 3, 3, 4, 5, 6, 7, 9]) for idle in is_idle]
    dilations = [make.pick([1, 1, 1, 1, 2, 3]) for _ in kernel]
    reaches = [(taps - 1) * dilation for taps, dilation in zip(kernel, dilations, strict=True)]
    pads = [
        0 if idle else make.pick([0, 1, reach // 2, reach // 2, reach, reach + 2])
        for idle, reach in zip(is_idle * 2, reaches * 2, strict=True)
    ]
    padding: dict[str, Any] = {"pads": pads}
    if make.chance(0.2):
        padding, pads = {"auto_pad": make.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}, [0] * len(pads)
    for axis, size in enumerate(x.shape[2:]):
        need(isinstance(size, str) or size + pads[axis] + pads[axis + len(kernel)] > reaches[axis])
    group = make.pick([1, 1, 1, 1, *[count for count in (2, x.size(1)) if not x.size(1) % count]])
    strides = [make.pick([1, 1, 1, 1, 2, 3]) for _ in kernel]
    filters = group * make.pick([1, 2, 3, 5])
    return _conv(make, x, filters, kernel, group, strides=strides, dilations=dilations, **padding)


@_motif
def conv_in_float16(make: Maker, x: Tensor) -> Tensor:
    """Whole numbers, so that the order of the terms cannot show."""
    x = _as_image(make, x)
    signs = make.value("Cast", make.op("Sign", x), to=TensorProto.FLOAT16)
    weight = make.const(make.numbers.integers(-2, 3, (3, x.size(1), 3, *[1] * (x.rank - 3))), np.float16)
    y = make.value("Conv", signs, weight, pads=[1, *[0] * (x.rank - 3)] * 2)
    return make.op("Cast", y, to=TensorProto.FLOAT, shape=x.resized(1, 3))


@_motif
def odd_channels_between_convs(make: Maker, x: Tensor) -> Tensor:
    x = _as_image(make, x)
    channels, point = make.pick([1, 3, 5, 6]), [1] * (x.rank - 2)
    y = first = _conv(make, x, channels, point)
    for step in (make.pick(range(6)) for _ in range(make.pick([1, 2, 3]))):
        if step == 0:
            y = make.grow(y, same_shape=True)
        elif step == 1:
            y = _conv(make, y, channels, point, make.pick([channels, channels, 1]))
        elif step == 2:
            y = make.either_order(make.pick(["Add", "Mul", "Max"]), y, first)
        elif step == 3:
            y = make.op(make.pick(["PRelu", "Add", "Mul"]), y, make.weight(make.pick([1, channels]), *point))
        elif step == 4:
            pooled = make.op("GlobalAveragePool", y, shape=(*y.shape[:2], *point))
            y = make.op("Mul", y, make.op("Sigmoid", _conv(make, pooled, channels, point)))
            make.allows_empty = False
        else:
            y = make.op(make.pick(["Relu", "Softmax", "LpNormalization"]), y)
    return _conv(make, y, make.pick([2, 4]), point)


def _resizing(make: Maker, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that resizes tensors of this shape, all to one size."""
    can_halve = all(isinstance(size, int) and size > 1 for size in x.shape[2:])
    factor = make.pick([2, 2, 2, 1.5, 0.5 if can_halve else 3])
    scales = [1, make.pick([1] * 9 + [2]), *[factor] * (x.rank - 2)]
    shape: list[Dim] = [x.shape[0], x.size(1) * int(scales[1]), *(make.fresh("d") for _ in x.shape[2:])]
    attributes: dict[str, Any] = {"mode": make.pick(["nearest", "linear"]), "shape": shape}
    if make.opset < 11:
        op = "Resize" if make.opset == 10 else "Upsample"
        return lambda y: make.op(op, y, make.const(scales), **attributes)
    modes = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize"]
    mode = make.pick(modes + ["tf_half_pixel_for_nn"] * (make.opset < 13))
    attributes["coordinate_transformation_mode"], axes = mode, list(range(x.rank))
    if make.opset >= 18 and scales[1] == 1 and make.chance(0.4):
        attributes["axes"] = axes = axes[make.pick([1, 2]) :][:: make.pick([1, -1])]
        attributes["keep_aspect_ratio_policy"] = make.pick(["stretch"] * 3 + ["not_smaller"])
    corners = [0] * len(axes) + [1.2 if axis > 1 else 1 for axis in axes]
    operands = [make.const(corners if mode == "tf_crop_and_resize" else [])]
    if make.chance():
        operands.append(make.const([scales[axis] for axis in axes]))
    else:
        dims = make.value("Gather", make.value("Shape", x), axes)
        sizes = make.value("Mul", dims, [math.ceil(scales[axis]) for axis in axes])
        operands += [make.const([]) if make.opset < 13 else "", sizes]
    return lambda y: make.op("Resize", y, *operands, **attributes)


@_motif
def feature_pyramid(make: Maker, x: Tensor) -> Tensor:
    x = _as_image(make, x)
    make.allows_empty = False
    resized = _resizing(make, x)
    y = large = resized(x)
    if make.chance(0.7):
        others = [make.op("Tanh", resized(make.op("Abs", x))) if make.chance(0.9) else large]
        others += [resized(make.op("Neg", x))] if make.chance(0.3) else []
        parts = make.random.sample([large, *others], k=len(others) + 1)
        shape = large.resized(1, sum(part.size(1) for part in parts))
        y = make.op("Concat", *parts, axis=make.spelt(1, x.rank), shape=shape)
    point, filters = [1] * (x.rank - 2), make.pick([1, 1, 2, 9])
    near_misses: list[dict[str, Any]] = [{"pads": point * 2}, {"strides": [2] * len(point)}]
    result = _conv(make, y, filters, point, **(make.pick(near_misses) if make.chance(0.2) else {}))
    return make.op("Mul", result, _conv(make, y, filters, point)) if make.chance(0.2) else result


@_motif
def int8_activations(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 10 and x.rank >= 2)
    shape = (x.size(1),) if make.opset >= 13 and make.chance(0.3) else ()
    scale = make.const(make.numbers.uniform(0.01, 0.1, shape))
    zeros = [make.const(make.numbers.choice([0, 0, 3, -128, 127], shape), np.int8) for _ in range(2)]
    if make.opset >= 21 and make.chance(0.3):
        levels, zeros = make.value("QuantizeLinear", x, scale, output_dtype=TensorProto.INT8), ["", zeros[0]]
    else:
        levels = make.value("QuantizeLinear", x, scale, zeros[0])
    y = make.op("DequantizeLinear", levels, scale, zeros[0], shape=x.shape)
    if make.chance(0.2):
        y = make.op(
            "Add", y, make.op("DequantizeLinear", levels, scale, make.pick([zeros[1], ""]), shape=x.shape)
        )
    if make.chance(0.15):
        y = make.op("Add", y, make.op("Cast", levels, to=TensorProto.FLOAT, shape=x.shape))
    if make.chance():
        return y
    weight = make.const(make.numbers.integers(-128, 128, (x.size(-1), 3)), np.int8)
    zero = [make.const(make.pick([0, -5]), np.int8)] * make.chance()
    return make.op(
        "MatMul", y, make.value("DequantizeLinear", weight, make.const(0.01), *zero), shape=x.resized(-1, 3)
    )


@_motif
def fourier_transform(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 17 and 2 <= x.rank <= 4)
    make.allows_empty = False
    if make.chance(0.4):
        x = make.op("Flatten", x, shape=(x.shape[0], make.fresh("d")))
    signal = make.track(make.with_axes("Unsqueeze", x, [x.rank]), (*x.shape, 1))
    if make.chance(0.3):
        signal = make.op("Concat", signal, make.op("Tanh", signal), axis=-1, shape=(*x.shape, 2))
    onesided = make.pick([None, 0, 1]) if signal.size(-1) == 1 else 0
    if x.rank == 2 and make.chance(0.7):
        length = make.pick([2, 3, 4])
        window = make.const(make.numbers.uniform(0, 1, length)) if make.chance(0.7) else ""
        given = make.const(length, np.int64) if not window or make.chance() else ""
        step, bins = make.const(make.pick([1, 2, 5]), np.int64), length if onesided == 0 else length // 2 + 1
        spectra = (x.shape[0], make.fresh("d"), bins, 2)
        return make.op("STFT", signal, step, window, given, onesided=onesided, shape=spectra)
    axis = make.pick([x.rank - 1, x.rank - 1, -2, 1])
    operands = [make.const(make.pick([3, 8, 10]), np.int64) if make.chance(0.3) else ""]
    operands += [make.const(axis, np.int64)] * (make.opset >= 20)
    attributes = {"axis": axis if make.opset < 20 else None, "inverse": 0 if onesided else make.pick([0, 1])}
    shape = (*signal.resized(axis, make.fresh("d"))[:-1], 2)
    return make.op("DFT", signal, *operands, onesided=onesided, shape=shape, **attributes)


def _stored(make: Maker, *shape: int) -> Any:
    """Return weights that may hold float16 or bfloat16 values, or all but one of them."""
    weights = (make.numbers.standard_normal(shape) * 0.2).astype(np.float32)
    if make.chance(0.4):
        weights = weights.astype(np.float16).astype(np.float32)
    elif make.chance(0.7):
        weights = (weights.view(np.uint32) & 0xFFFF0000).view(np.float32)
    if make.chance(0.3):
        weights.flat[-1] = make.pick([-0.0, 1e-7, 2.0**-30, 1.0004])
    return weights


@_motif
def weights_of_16_bits(make: Maker, x: Tensor) -> Tensor:
    width, inner = x.size(-1), make.pick([70, 70, 1100])
    need(0 < width <= 12)
    y = make.op(
        "MatMul", x, make.const(_stored(make, width, inner), stem=LEARNED), shape=x.resized(-1, inner)
    )
    y = make.either_order("Mul", y, make.const(make.pick([0.3, 2]))) if make.chance() else y
    back = make.const(_stored(make, inner, width), stem=LEARNED)
    return make.op("MatMul", make.op("Tanh", y), back, shape=x.shape)


@_motif
def tied_weights(make: Maker, x: Tensor) -> Tensor:
    width = x.size(-1)
    need(2 < width <= 12)
    table = _stored(make, 4200 // width, width)
    copy = (table.T if make.chance(0.7) else table.reshape(width, -1)).copy()
    if make.chance(0.25):
        copy.flat[make.pick([1, -1, copy.size // 2])] += 0.5
    y = make.op("MatMul", x, make.const(copy, stem=LEARNED), shape=x.resized(-1, len(table)))
    y = make.either_order("Mul", y, make.const(0.3)) if make.chance(0.3) else y
    if make.chance(0.7):
        return make.op("MatMul", make.op("Tanh", y), make.const(table, stem=LEARNED), shape=x.shape)
    make.allows_empty = False
    rows = make.value("ArgMax", y, axis=x.rank - 1, keepdims=0)
    return make.op("Gather", make.const(table, stem=LEARNED), rows, shape=x.shape)
