"""Linear branches that read one input and are added up are one layer."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Node, Value
from onnxfold.ops.accessors import Window, window_of
from onnxfold.passes.common.affine import Affine
from onnxfold.passes.common.cancellation import is_recentred
from onnxfold.passes.common.matching import operand_orders
from onnxfold.passes.layers.chains import are_moderate, bias_of, is_plain_conv, sum_of
from onnxfold.passes.layers.definitions import LAYERS
from onnxfold.passes.layers.dense import Dense, dense_before, matrix, stage_dense
from onnxfold.passes.scales.scaling import AFFINE_OPERATORS, IDENTITY, along, can_centre_later, read_affine
from onnxfold.rewrite import Builder, Outcome


@LAYERS.rule("Add")
def merge_conv_branches(node: Node, build: Builder) -> Outcome:
    """A Conv takes in a parallel Conv whose window lies within its own, or a scaled copy of its input."""
    for result, other in operand_orders(node):
        conv = _conv_before(result)
        if conv is None or (window := window_of(conv)) is None:
            continue
        twin = _conv_before(other)
        if twin is not None and twin.inputs[0] is conv.inputs[0]:
            merged = _with_conv(conv, window, twin, build)
        else:
            merged = _with_shortcut(conv, window, _shortcut(other, conv.inputs[0], build), build)
        if merged is not None and not is_recentred(node.output):
            return merged
    return None


def _conv_before(value: Value) -> Node | None:
    conv = value.sole_producer("Conv")
    return conv if conv is not None and is_plain_conv(conv) else None


def _shortcut(value: Value, x: Value, build: Builder) -> Affine | None:
    """Return the vectors that scale and shift the channels of `x` into this value."""
    if value is x:
        return IDENTITY
    node = value.sole_producer(*AFFINE_OPERATORS)
    if node is None or x not in node.inputs or not x.rank:
        return None
    step = read_affine(node, build)
    if step is None or node.inputs[step[0]] is not x or not can_centre_later(step[1].shift, 1, x.dtype):
        return None
    return along(step[1], 1 - x.rank)


def _taps(outer: Window, inner: Window) -> tuple[slice, ...] | None:
    """Return where the taps of one window lie among those of another, with equal output sizes."""
    rank, places = len(outer.sizes), []
    if outer.strides != inner.strides:
        return None
    for axis, (size, dilation) in enumerate(zip(inner.sizes, outer.dilations, strict=True)):
        before, after = (outer.pads[i] - inner.pads[i] for i in (axis, axis + rank))
        step = inner.dilations[axis] if size > 1 else dilation
        if min(before, after) < 0 or before % dilation or step % dilation:
            return None
        if before + (size - 1) * step + after != (outer.sizes[axis] - 1) * dilation:
            return None
        places.append(
            slice(before // dilation, (before + (size - 1) * step) // dilation + 1, step // dilation)
        )
    return tuple(places)


def _with_conv(conv: Node, window: Window, twin: Node, build: Builder) -> Value | None:
    weights, inner = (conv.inputs[1], twin.inputs[1]), window_of(twin)
    taps = None if inner is None else _taps(window, inner)
    if (
        taps is None
        or len({(weight.shape or ())[:2] for weight in weights}) != 1
        or not are_moderate(*weights)
    ):
        return None

    def add(outer: Array, inside: Array) -> Array:
        total = outer.copy()
        total[(slice(None), slice(None), *taps)] += inside
        return total

    return _rebuilt(conv, build.derive(add, *weights), sum_of(bias_of(conv), bias_of(twin)), build)


def _with_shortcut(conv: Node, window: Window, shortcut: Affine | None, build: Builder) -> Value | None:
    weight, ones = conv.inputs[1], (1,) * len(window.sizes)
    channels, per_group = (weight.static_shape or ())[:2]
    taps = None if shortcut is None else _taps(window, Window(ones, (0,) * 2 * len(ones), ones, ones))
    if (
        shortcut is None
        or taps is None
        or channels != per_group * conv.attr("group")
        or not are_moderate(weight)
    ):
        return None

    def add(array: Array) -> Array:
        total, each = array.copy(), np.arange(channels)
        total[(each, each % per_group, *[tap.start for tap in taps])] += shortcut.scale
        return total

    shift = np.broadcast_to(shortcut.shift, channels) if shortcut.shift.any() else None
    return _rebuilt(conv, build.derive(add, weight), sum_of(bias_of(conv), shift), build)


def _rebuilt(conv: Node, weight: Value, bias: Array | None, build: Builder) -> Value:
    return build.like(
        conv, conv.inputs[0], weight, None if bias is None else build.const(bias, weight.dtype, "bias")
    )


@LAYERS.rule("Add")
def merge_dense_branches(node: Node, build: Builder) -> Outcome:
    """A MatMul or Gemm takes in a parallel one, or a parallel low-rank pair such as a LoRA adapter."""
    left = dense_before(node.inputs[0])
    right = None if left is None else dense_before(node.inputs[1])
    if left is None or right is None or left.outputs != right.outputs or is_recentred(node.output):
        return None
    if left.x is right.x:
        return _added(left, [right], build)
    for main, last in ((left, right), (right, left)):
        first = dense_before(last.x)
        if first is not None and first.x is main.x and first.bias is None:
            return _added(main, [first, last], build)
    return None


def _added(main: Dense, branch: list[Dense], build: Builder) -> Value | None:
    weights = [dense.weight for dense in (main, *branch)]
    if not are_moderate(*weights):
        return None

    def add(own: Array, *others: Array) -> Array:
        factors = [matrix(array, dense) for array, dense in zip(others, branch, strict=True)]
        product = factors[0] if len(factors) == 1 else factors[0].astype(np.float64) @ factors[1]
        return np.asarray(matrix(own, main) + product)

    weight = build.derive(add, *weights, shape=(main.inputs, main.outputs))
    return stage_dense(main.x, weight, sum_of(main.bias, branch[-1].bias), build)
