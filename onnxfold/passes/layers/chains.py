"""Two linear layers in a row, with nothing between them, are one."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.passes.common.cancellation import is_recentred
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layers.definitions import LAYERS
from onnxfold.passes.layers.dense import dense_before, matrix, read_dense, stage_dense
from onnxfold.passes.scales.commuting import is_padded
from onnxfold.passes.scales.scaling import can_centre_later, limits_of
from onnxfold.rewrite import Builder, Outcome

# Writing an element of the tensor in between and reading it again takes as long as this many multiplications.
_ROUND_TRIP = 64
_MAX_GROWTH = 4096  # Weights.
_MAX_WORK = 1 << 33  # Multiplications to compute the merged weights.


def are_moderate(*weights: Value) -> bool:
    """Tell whether sums and products of these weights stay far from their type's limits."""
    limit = limits_of(dtypes.FLOAT).magnitude
    return all(
        w.const is not None
        and w.dtype in (dtypes.FLOAT, dtypes.DOUBLE)
        and 1 / limit <= w.const.max_abs <= limit
        for w in weights
    )


def is_plain_conv(node: Node) -> bool:
    """Tell whether a Conv's weights and bias are constants that may be changed."""
    return all(can_rewrite(value) for value in node.inputs[1:] if value.name) and not is_quantized(node)


def bias_of(conv: Node) -> Array | None:
    bias = conv.input(2)
    return None if bias is None or bias.array is None else bias.array.astype(np.float64)


def sum_of(*biases: Array | None) -> Array | None:
    given = [np.asarray(bias, np.float64) for bias in biases if bias is not None]
    return np.sum(given, axis=0) if given else None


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
