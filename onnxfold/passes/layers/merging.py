"""Linear layers in a row, or in parallel and added up, are one. So are a MatMul and its Add."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Array, Node, Value
from onnxfold.ops.accessors import Window, is_padded, window_of
from onnxfold.passes.common.affine import Affine, as_vector, is_row
from onnxfold.passes.common.matching import is_filled_with, keeps_shape, operand_orders
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import is_recentred
from onnxfold.passes.layers.linear import (
    Dense,
    are_moderate,
    bias_of,
    dense_before,
    is_plain_conv,
    matrix,
    read_dense,
    stage_dense,
    sum_of,
)
from onnxfold.passes.scales.scaling import AFFINE_OPERATORS, IDENTITY, can_centre_later, read_affine
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

# Writing an element of the tensor in between and reading it again takes as long as this many multiplications.
_ROUND_TRIP = 64
_MAX_GROWTH = 4096  # Weights.
_MAX_WORK = 1 << 33  # Multiplications to compute the merged weights.
LAYERS = define_pass(
    "merge-layers", Phase.COMPACT, "Merge linear layers in a row or in parallel, and MatMul with its Add."
)


def _is_cheaper(first: int, second: int, merged: int, between: int) -> bool:
    """Compare by the numbers of weights, each of which costs one multiplication a position."""
    saved = min(_ROUND_TRIP * between, _MAX_GROWTH)
    return merged <= first + second + saved and merged * between <= _MAX_WORK


def _can_carry(bias: Array | None, through: Value) -> bool:
    weights = through.const
    return bias is None or (weights is not None and can_centre_later(bias, weights.max_abs, through.dtype))


@LAYERS.rule("MatMul", "Gemm")
def merge_dense_chain(node: Node, build: Builder) -> Outcome:
    """Two MatMuls or Gemms with constant weights become one, unless the first is a bottleneck."""
    first = dense_before(node.inputs[0])
    second = None if first is None else read_dense(node)
    if first is None or second is None or first.outputs != second.inputs:
        return None
    sizes = first.inputs * first.outputs, second.inputs * second.outputs, first.inputs * second.outputs
    if not _is_cheaper(*sizes, first.outputs) or not are_moderate(first.weight, second.weight):
        return None
    if not _can_carry(first.bias, second.weight) or is_recentred(node.output):
        return None
    weight = build.derive(
        lambda a, b: matrix(a, first).astype(np.float64) @ matrix(b, second),
        first.weight,
        second.weight,
        shape=(first.inputs, second.outputs),
    )
    carried = None
    if first.bias is not None and (array := second.weight.array) is not None:
        carried = first.bias.astype(np.float64) @ matrix(array, second)
    return stage_dense(first.x, weight, sum_of(carried, second.bias), build)


@LAYERS.rule("Conv")
def merge_conv_chain(node: Node, build: Builder) -> Outcome:
    """Two Convs, one of them 1x1, become one where that is no more work and padding allows it."""
    first = node.inputs[0].sole_producer("Conv")
    if first is None:
        return None
    if not all(conv.attr("group") == 1 and is_plain_conv(conv) for conv in (first, node)):
        return None
    weights = first.inputs[1], node.inputs[1]
    inner, outer = (weight.static_shape or () for weight in weights)
    bias = bias_of(first)
    if _is_pointwise(node):
        kept, formula = first, "om,mi...->oi..."
    elif _is_pointwise(first) and not (is_padded(node) and bias is not None and bias.any()):
        kept, formula = node, "om...,mi->oi..."
    else:
        return None
    shape = (outer[0], inner[1], *(inner if kept is first else outer)[2:])
    if not _is_cheaper(math.prod(inner), math.prod(outer), math.prod(shape), inner[0]):
        return None
    if not are_moderate(*weights) or not _can_carry(bias, weights[1]) or is_recentred(node.output):
        return None

    def multiply(a: Array, b: Array) -> Array:
        a, b = (a, b.reshape(outer[:2])) if kept is first else (a.reshape(inner[:2]), b)
        return np.einsum(formula, b.astype(np.float64), a, optimize=True)  # type: ignore[no-any-return]

    if bias is not None and (array := weights[1].array) is not None:
        bias = array.reshape(*outer[:2], -1).sum(2, np.float64) @ bias
    total = sum_of(bias, bias_of(node))
    new_bias = None if total is None else build.const(total, weights[0].dtype, stem="bias")
    return build.like(kept, first.inputs[0], build.derive(multiply, *weights, shape=shape), new_bias)


def _is_pointwise(conv: Node) -> bool:
    window = (*(conv.inputs[1].static_shape or ())[2:], *conv.attr("strides", ()))
    return all(size == 1 for size in window) and not is_padded(conv)


@LAYERS.rule("Add")
def merge_conv_branches(node: Node, build: Builder) -> Outcome:
    """A Conv takes in a parallel Conv whose window lies within its own, or a scaled copy of its input."""
    for result, other in operand_orders(node):
        conv = _conv_before(result)
        if conv is None or (window := window_of(conv)) is None:
            continue
        parallel = _conv_before(other)
        if parallel is not None and parallel.inputs[0] is conv.inputs[0]:
            merged = _with_conv(conv, window, parallel, build)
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
    return step[1].along(1 - x.rank)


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


def _with_conv(conv: Node, window: Window, parallel: Node, build: Builder) -> Value | None:
    weights, inner = (conv.inputs[1], parallel.inputs[1]), window_of(parallel)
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

    return _rebuilt(conv, build.derive(add, *weights), sum_of(bias_of(conv), bias_of(parallel)), build)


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


@LAYERS.rule("Add")
def matmul_add_to_gemm(node: Node, build: Builder) -> Outcome:
    """A product of two matrices and an Add that does not enlarge it become a Gemm."""
    for result, addend in operand_orders(node):
        product = result.sole_producer("MatMul", "Gemm")
        if product is None:
            continue
        bias = product.input(2)
        if (bias is not None and not is_filled_with(bias, 0)) or is_quantized(product) or is_quantized(node):
            continue
        if all(value.rank == 2 for value in product.inputs[:2]) and keeps_shape(addend, result):
            if result.shape and is_row(addend, result.shape[-1]):
                addend = as_vector(addend, build)
            return build.op("Gemm", *product.inputs[:2], addend, **(product.attributes | {"beta": None}))
    return None
