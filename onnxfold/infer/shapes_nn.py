"""Shapes of convolutions, pools, resizing, recurrent layers and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxfold.infer.elements import elements, elements_of
from onnxfold.infer.registry import (
    Constraints,
    Partial,
    axis_in,
    number,
    require_rank,
    shape_of,
    shape_rule,
    shapes_rule,
)
from onnxfold.ir import Dim, Node, Shape, dtypes
from onnxfold.ir.dim import Poly
from onnxfold.ir.dim_bounds import at_least
from onnxfold.ir.dim_math import ceil_div, floor_div
from onnxfold.ops.accessors import resize_scales, second_operand, windows
from onnxfold.ops.traits import GLOBAL_POOLS, POOLS, RECURRENT

# onnxruntime computes some sizes in float32, which rounds larger numbers.


def _pads_itself(node: Node) -> bool:
    return node.attr("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


@shape_rule("Conv ConvInteger QLinearConv com.microsoft::FusedConv")
def conv(node: Node, constraints: Constraints) -> Partial:
    data, filters = node.inputs[0], shape_of(second_operand(node))
    if data.shape is None:
        return [None, filters[0], *[None] * (len(filters) - 2)]
    require_rank(data.shape, len(filters))
    constraints.same(data.shape[1], filters[1] * node.attr("group", 1))
    sizes = [data.shape[0], filters[0]]
    for size, (reach, stride, before, after) in zip(data.shape[2:], windows(node, filters[2:]), strict=True):
        span = size + (stride - 1) if _pads_itself(node) else size + (before + after + stride - reach)
        sizes.append(span if stride == 1 else floor_div(span, stride))
    return sizes


@shape_rule("ConvTranspose")
def conv_transpose(node: Node, constraints: Constraints) -> Partial:
    data, filters = shape_of(node.inputs[0]), shape_of(node.inputs[1])
    sizes: list[Dim | None] = [data[0], filters[1] * node.attr("group")]
    count = len(data) - 2
    if given := node.attr("output_shape"):
        return [*sizes, *given[-count:]]
    extras = node.attr("output_padding") or (0,) * count
    for size, window, extra in zip(data[2:], windows(node, filters[2:]), extras, strict=True):
        reach, stride, before, after = window
        if _pads_itself(node):
            sizes.append(size * stride if not extra and at_least(reach, stride) else None)
        else:
            sizes.append((size - 1) * stride + extra + reach - before - after)
    return sizes


@shapes_rule(POOLS)
def pool(node: Node, constraints: Constraints) -> Sequence[Partial]:
    data = shape_of(node.inputs[0])
    each = windows(node, node.attr("kernel_shape"))
    require_rank(data, len(each) + 2)
    return [[*data[:2], *[_pooled(node, *pair) for pair in zip(data[2:], each, strict=True)]]] * 2


def _pooled(node: Node, size: Dim, window: tuple[Dim, int, int, int]) -> Dim | None:
    """Return an output size, but not in the corners where runtimes and opsets round differently."""
    reach, stride, before, after = window
    rounds_up = node.attr("ceil_mode")
    if _pads_itself(node):
        plain = not rounds_up and all(dilation == 1 for dilation in node.attr("dilations", ()))
        return ceil_div(size, stride) if plain else None
    room = size + (before + after) - reach
    if stride == 1 and not rounds_up:
        return room + 1
    if not at_least(room, 0):
        return None
    if not rounds_up:
        return floor_div(room, stride) + 1
    if not at_least(dtypes.EXACT_IN_FLOAT, room):
        return None
    steps = ceil_div(room, stride)
    return steps + 1 if at_least(size + before - 1, steps * stride) else None


@shape_rule(GLOBAL_POOLS)
def global_pool(node: Node, constraints: Constraints) -> Partial:
    shape = shape_of(node.inputs[0])
    return (*shape[:2], *[1] * (len(shape) - 2))


@shape_rule("Resize Upsample")
def resize(node: Node, constraints: Constraints) -> Partial:
    shape = shape_of(node.inputs[0])
    axes = [axis_in(axis, len(shape)) for axis in node.attr("axes") or range(len(shape))]
    sizes = dict(zip(axes, _resized(node, tuple(shape[axis] for axis in axes)) or (), strict=False))
    return [sizes.get(axis) if axis in axes else size for axis, size in enumerate(shape)]


def _resized(node: Node, shape: Shape) -> Partial:
    if (sizes := node.input(3)) is not None and sizes.shape != (0,):
        stretches = node.attr("keep_aspect_ratio_policy", "stretch") == "stretch"
        return elements(sizes) if stretches else None
    scales = resize_scales(node)
    if scales is None or node.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    return [_scaled(size, scale) for size, scale in zip(shape, scales, strict=True)]


def _scaled(size: Dim, scale: float) -> Dim | None:
    """Return `floor(size * scale)` where float32 arithmetic gives the same."""
    if not isinstance(size, Poly):
        exact = math.floor(size * scale)
        return exact if exact == int(np.float32(size) * np.float32(scale)) else None
    numerator, denominator = scale.as_integer_ratio()
    is_exact = numerator > 0 and at_least(dtypes.EXACT_IN_FLOAT, size * numerator)
    return floor_div(size * numerator, denominator) if is_exact else None


@shape_rule("GridSample")
def grid_sample(node: Node, constraints: Constraints) -> Partial:
    return (*shape_of(node.inputs[0])[:2], *shape_of(node.inputs[1])[1:-1])


@shape_rule("AffineGrid")
def affine_grid(node: Node, constraints: Constraints) -> Partial:
    batch, _, *spatial = elements_of(node.inputs[1])
    return [batch, *spatial, len(spatial)]


@shape_rule("RoiAlign")
def roi_align(node: Node, constraints: Constraints) -> Partial:
    regions, channels = shape_of(node.inputs[1])[0], shape_of(node.inputs[0])[1]
    return [regions, channels, node.attr("output_height"), node.attr("output_width")]


@shapes_rule(RECURRENT)
def recurrent(node: Node, constraints: Constraints) -> Sequence[Partial]:
    for value in (node.inputs[0], *node.inputs[5:7]):
        require_rank(value.shape, 3)
    first, second, _ = node.inputs[0].shape or (None, None, None)
    directions = 2 if node.attr("direction") == "bidirectional" else 1
    hidden = node.attr("hidden_size") or shape_of(node.inputs[2])[2]
    batch_first = node.attr("layout")
    for state in node.inputs[5:7]:
        if state.shape is not None and first is not None and second is not None:
            constraints.same(*((first, state.shape[0]) if batch_first else (second, state.shape[1])))
    if batch_first:
        return [[first, second, directions, hidden], *[[first, directions, hidden]] * 2]
    return [[first, directions, second, hidden], *[[directions, second, hidden]] * 2]


@shapes_rule("Attention")
def attention(node: Node, constraints: Constraints) -> Sequence[Partial]:
    query, key, value = (shape_of(value) for value in node.inputs[:3])
    if len(query) == 3:
        heads, shared = node.attr("q_num_heads"), node.attr("kv_num_heads")
        key, value = ((s[0], shared, s[1], floor_div(s[2], number(shared))) for s in (key, value))
        output: Shape = (*query[:2], heads * value[3])
    else:
        output = (*query[:3], value[3])
    past = node.input(4)
    total = key[2] if past is None else key[2] + shape_of(past)[2]
    return [output, (*key[:2], total, key[3]), (*value[:2], total, value[3]), [None] * 4]


@shape_rule("STFT")
def stft(node: Node, constraints: Constraints) -> Partial:
    batch, samples = shape_of(node.inputs[0])[:2]
    given = node.input(3)
    length = shape_of(node.inputs[2])[0] if given is None else elements_of(given)[0]
    step = number(elements_of(node.inputs[1])[0])
    frames = floor_div(samples - length, step) + 1 if at_least(samples, length) else None
    return [batch, frames, floor_div(length, 2) + 1 if node.attr("onesided") else length, 2]
