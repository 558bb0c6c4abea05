"""Adapters for operators that changed their meaning, their name or a default."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Node, dtypes
from onnxfold.ir.dim_bounds import differ
from onnxfold.ops.accessors import is_training, windows
from onnxfold.ops.traits import SOFTMAXES, VARIADIC
from onnxfold.passes.convert.adapter import (
    Converted,
    adapts,
    crosses,
    expands,
    rank_of,
    rebuild,
    reshape_like,
    size_of,
)
from onnxfold.passes.convert.expansions import check_group_parameters, expand_group_normalization
from onnxfold.passes.convert.signature import UnconvertibleError
from onnxfold.rewrite import Builder

_OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


@adapts(*SOFTMAXES)
def respan_softmax(node: Node, build: Builder) -> Converted:
    """Before opset 13 these span every axis from `axis` on; since then, only that one."""
    x, axis = node.inputs[0], node.attr("axis")
    if not crosses(node, build, 13) or axis == -1:
        return None
    if build.opset < 13:
        swap = list(range(rank_of(x)))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        return build.transpose(rebuild(node, build, build.transpose(x, swap), axis=len(swap) - 1)[0], swap)
    if x.shape:
        spanned = [index for index in range(axis % len(x.shape), len(x.shape)) if x.shape[index] != 1]
        if len(spanned) <= 1:
            return rebuild(node, build, x, axis=spanned[0] if spanned else axis)
    return reshape_like(build, rebuild(node, build, build.op("Flatten", x, axis=axis), axis=1)[0], x)


@expands("Scatter", "ScatterElements")
def rename_scatter(node: Node, build: Builder) -> Converted:
    return rebuild(node, build, *node.inputs, op="ScatterElements" if build.opset >= 11 else "Scatter")


@adapts("BatchNormalization")
def restate_batchnorm(node: Node, build: Builder) -> Converted:
    x, *parameters = node.inputs
    if crosses(node, build, 14) and is_training(node):
        raise UnconvertibleError("its outputs in training mode differ between these opsets")
    if build.opset < 15 and len({value.dtype for value in node.inputs[: 5 if build.opset < 14 else 3]}) > 1:
        # A variance may not fit the input's type.
        wide = dtypes.DOUBLE if any(value.dtype == dtypes.DOUBLE for value in node.inputs) else dtypes.FLOAT
        y, *statistics = rebuild(node, build, *[build.cast(value, wide) for value in node.inputs])
        return [build.cast(new, old.dtype) for new, old in zip([y, *statistics], node.outputs, strict=False)]
    if build.opset < 9 or node.attr("spatial", 1):
        return rebuild(node, build, *node.inputs)
    # Statistics for each element are those of channels, once the tensor is flat.
    flat = [build.reshape(value, [-1]) for value in parameters]
    return reshape_like(build, rebuild(node, build, build.op("Flatten", x), *flat, spatial=None)[0], x)


@adapts("GroupNormalization")
def spread_group_parameters(node: Node, build: Builder) -> Converted:
    """Opset 18, whose form is deprecated, has a scale and a bias for each group; 21 for each channel."""
    if build.opset < 21:
        return expand_group_normalization(node, build)
    if node.version >= 21:
        return None
    check_group_parameters(node)
    x, groups = node.inputs[0], node.attr("num_groups")
    indices = np.repeat(np.arange(groups), size_of(x, 1) // groups)
    return rebuild(node, build, x, *[build.op("Gather", value, indices) for value in node.inputs[1:]])


@adapts("GridSample")
def rename_grid_modes(node: Node, build: Builder) -> Converted:
    if not crosses(node, build, 20):
        return None
    if build.opset < 20 and node.inputs[0].rank not in (4, None):
        raise UnconvertibleError("that opset samples only images with two spatial axes")
    mode = node.attr("mode").removeprefix("bi")
    return rebuild(
        node, build, *node.inputs, mode=mode if build.opset >= 20 or mode == "nearest" else f"bi{mode}"
    )


@adapts("RoiAlign")
def keep_roi_offset(node: Node, build: Builder) -> Converted:
    """The default that opset 16 brought is not what the operator did before."""
    if not crosses(node, build, 16):
        return None
    if build.opset >= 16:
        return rebuild(node, build, *node.inputs, coordinate_transformation_mode="output_half_pixel")
    if node.attr("coordinate_transformation_mode") != "output_half_pixel":
        raise UnconvertibleError("that opset has no half-pixel offset")
    return rebuild(node, build, *node.inputs, coordinate_transformation_mode=None)


@adapts("HammingWindow")
def keep_hamming_coefficients(node: Node, build: Builder) -> Converted:
    """Opset 29 made the coefficients attributes, with other defaults."""
    if not crosses(node, build, 29):
        return None
    if build.opset >= 29:
        return rebuild(node, build, *node.inputs, alpha=_OLD_HAMMING["alpha"], beta=_OLD_HAMMING["beta"])
    if any(abs(node.attr(name) - value) > 1e-6 for name, value in _OLD_HAMMING.items()):
        raise UnconvertibleError("that opset has other coefficients")
    return rebuild(node, build, *node.inputs, alpha=None, beta=None)


@adapts(*VARIADIC)
def restate_variadic(node: Node, build: Builder) -> Converted:
    result, *others = node.inputs
    if node.op in ("Max", "Min") and 9 <= build.opset < 12 and result.dtype in (dtypes.INT32, dtypes.INT64):
        for other in others:
            result = build.op(
                "Where", build.op("Greater" if node.op == "Max" else "Less", other, result), other, result
            )
        return result
    shapes = {value.shape for value in node.inputs}
    if build.opset < 8 and len(node.inputs) > 1 and (len(shapes) > 1 or None in shapes):
        raise UnconvertibleError("that opset does not broadcast its inputs")
    return None


@adapts("Pow")
def cast_exponent(node: Node, build: Builder) -> Converted:
    x, power = node.inputs
    if build.opset >= 12 or x.dtype not in dtypes.FLOATS or power.dtype == x.dtype:
        return None
    return rebuild(node, build, x, build.cast(power, x.dtype))


@adapts("Mod")
def refuse_floored_float_remainder(node: Node, build: Builder) -> Converted:
    if build.opset < 28 and node.inputs[0].dtype in dtypes.FLOATS and not node.attr("fmod"):
        raise UnconvertibleError("that opset has only `fmod` for floats")
    return None


@adapts("Scan")
def refuse_batched_scan(node: Node, build: Builder) -> Converted:
    if crosses(node, build, 9):
        raise UnconvertibleError("it has a batch axis at opset 8, and none later")
    return None


@adapts("MaxPool", "AveragePool")
def refuse_overhanging_window(node: Node, build: Builder) -> Converted:
    kernel, ceils = node.attr("kernel_shape"), node.attr("ceil_mode")
    if node.attr("auto_pad").startswith("SAME"):
        return None
    sizes = (node.inputs[0].shape or (None,) * (len(kernel) + 2))[2:]
    for size, (span, stride, before, after) in zip(sizes, windows(node, kernel), strict=True):
        assert isinstance(span, int)
        room = size + before + after - span if isinstance(size, int) else None
        # Only since opset 22 does `ceil_mode` leave out a last window that starts in the padding.
        overshoot = stride - 1 if room is None else -room % stride
        if ceils and node.version >= 22 > build.opset and after + overshoot >= span:
            raise UnconvertibleError("that opset could add a window that lies in the padding")
        is_undefined = not ceils and room is not None and room < 0
        if is_undefined and node.attr("count_include_pad") and crosses(node, build, 19):
            raise UnconvertibleError("its window exceeds its input, where the mean is not defined")
    return None


@adapts("MeanVarianceNormalization")
def spell_out_default_axes(node: Node, build: Builder) -> Converted:
    """The checker cannot expand the later definitions without them."""
    return rebuild(node, build, node.inputs[0], axes=node.attr("axes"))


@adapts("Attention")
def refuse_short_mask(node: Node, build: Builder) -> Converted:
    """Since opset 24, a mask may have fewer columns than there are keys."""
    mask, key, past = node.input(3), node.inputs[1], node.input(4)
    if build.opset < 24 <= node.version and mask and mask.shape and key.shape:
        total = key.shape[-2] + (past.shape[-2] if past and past.shape else 0)
        if (past is None or past.shape) and differ(mask.shape[-1], total):
            raise UnconvertibleError("that opset does not pad its mask")
    return None
