"""Layers that read one input, such as the query, key and value projections, run as one wider layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from onnxfold.ir import Array, Node, Value
from onnxfold.passes.common.matching import with_constant
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layers.chains import bias_of, is_plain_conv
from onnxfold.passes.layers.definitions import SIBLINGS
from onnxfold.passes.layers.dense import as_row, matrix, read_dense, stage_dense
from onnxfold.passes.layers.lanes import Lanes
from onnxfold.rewrite import Builder, Outcome

_MAX_READERS = 128
_MAX_BRANCH_NODES = 4
# The merged weights are in memory at once while they are written.
_MAX_BYTES = 256 * 2**20
_NBITS = "com.microsoft::MatMulNBits"


def _siblings(node: Node, kind: Callable[[Node], Hashable | None], ops: Sequence[str]) -> list[Node]:
    """Return the readers of the node's input that are of its kind, if it is the first of several."""
    uses = node.inputs[0].uses
    if not 2 <= len(uses) <= _MAX_READERS:
        return []
    alike = [r for r, index in uses if r.op in ops and not index and not r.frozen and r.graph is node.graph]
    if len(alike) < 2 or (own := kind(node)) is None:
        return []
    group = sorted((other for other in alike if kind(other) == own), key=lambda other: other.order)
    size = sum(weight.nbytes for other in group if (weight := other.inputs[1].const) is not None)
    return group if len(group) > 1 and group[0] is node and size <= _MAX_BYTES else []


def _stacked(values: Sequence[Value], axis: int, build: Builder) -> Value:
    shape = list(values[0].static_shape or ())
    shape[axis] = sum((value.static_shape or ())[axis] for value in values)
    return build.derive(lambda *arrays: np.concatenate(arrays, axis), *values, shape=shape)


def _biases(biases: Sequence[Array | None], widths: Sequence[int]) -> Array | None:
    if all(bias is None for bias in biases):
        return None
    return np.concatenate([np.zeros(n) if b is None else b for b, n in zip(biases, widths, strict=True)])


def _dense_kind(node: Node) -> Hashable | None:
    dense = read_dense(node)
    return None if dense is None or _merges_otherwise(node) else dense.inputs


def _merges_otherwise(layer: Node) -> bool:
    """Tell whether the layer may still merge with the next one or with a parallel one, which saves more."""
    result = layer.output
    while (step := result.sole_user("Add", "Mul")) is not None and with_constant(step) is not None:
        result = step.output
    reader = result.sole_user("MatMul", "Gemm", "Conv", "Add")
    if reader is None or reader.op != "Add":
        return reader is not None and reader.inputs[1].const is not None
    other = reader.inputs[reader.inputs[0] is result]
    for _ in range(_MAX_BRANCH_NODES):
        if (node := other.sole_producer("MatMul", "Gemm", "Conv", "Add", "Mul")) is None:
            break
        other = node.inputs[node.inputs[0].const is not None]
    return other is layer.inputs[0]


@SIBLINGS.rule("MatMul", "Gemm", exact=True)
def merge_sibling_matmuls(node: Node, build: Builder) -> Outcome:
    """MatMuls and Gemms of one input with constant weights become one and a Split."""
    group = _siblings(node, _dense_kind, ("MatMul", "Gemm"))
    layers = [dense for other in group if (dense := read_dense(other)) is not None]
    if not layers:
        return None
    x, widths, weights = node.inputs[0], [dense.outputs for dense in layers], [d.weight for d in layers]
    bias = _biases([dense.bias for dense in layers], widths)
    if all(dense.transposed for dense in layers):
        row = None if bias is None else build.const(bias, x.dtype, stem="bias")
        merged = build.like(node, x, _stacked(weights, 0, build), row, beta=None)
    else:

        def join(*arrays: Array) -> Array:
            return np.concatenate(list(map(matrix, arrays, layers)), 1)

        weight = build.derive(join, *weights, shape=(layers[0].inputs, sum(widths)))
        merged = stage_dense(x, weight, bias, build)
    return Lanes(merged, group, widths, -1, build).split()


def _conv_kind(conv: Node) -> Hashable | None:
    if conv.attr("group") != 1 or not is_plain_conv(conv) or _merges_otherwise(conv):
        return None
    return conv.attribute_key(), (conv.inputs[1].shape or ())[1:]


@SIBLINGS.rule("Conv", exact=True)
def merge_sibling_convs(node: Node, build: Builder) -> Outcome:
    """Convs of one input with the same window become one and a Split."""
    is_slower = node.inputs[1].rank == 4 and build.target.is_slow_at("split-image")
    group = [] if is_slower else _siblings(node, _conv_kind, ("Conv",))
    if not group:
        return None
    weights = [conv.inputs[1] for conv in group]
    widths = [(weight.static_shape or ())[0] for weight in weights]
    bias = _biases([bias_of(conv) for conv in group], widths)
    row = None if bias is None else build.const(bias, weights[0].dtype, stem="bias")
    merged = build.like(node, node.inputs[0], _stacked(weights, 0, build), row)
    return Lanes(merged, group, widths, 1 - len(weights[0].shape or ()), build).split()


def _integer_kind(node: Node) -> Hashable | None:
    weight, zero = node.inputs[1], node.input(3)
    shape = weight.static_shape or ()
    if not can_rewrite(weight) or len(shape) != 2 or not all(shape):
        return None
    if zero is not None and as_row(zero, shape[1]) is None:
        return None
    return weight.dtype, shape[0], node.input(2)


@SIBLINGS.rule("MatMulInteger", exact=True)
def merge_sibling_integer_matmuls(node: Node, build: Builder) -> Outcome:
    """MatMulIntegers of one input become one, and so do the Casts, scales and biases after them."""
    group = _siblings(node, _integer_kind, (node.op,))
    if not group:
        return None
    weights, zeros = [other.inputs[1] for other in group], [other.input(3) for other in group]
    widths = [(weight.static_shape or ())[1] for weight in weights]
    zero = zeros[0]
    if len(set(zeros)) > 1 or (zero is not None and zero.scalar is None):
        rows = [None if z is None else as_row(z, width) for z, width in zip(zeros, widths, strict=True)]
        zero = build.const(_biases(rows, widths), weights[0].dtype, stem="zero_point")
    merged = build.like(node, node.inputs[0], _stacked(weights, 1, build), node.input(2), zero)
    return Lanes(merged, group, widths, -1, build).split()


def _packed_kind(node: Node) -> Hashable | None:
    """Every constant of a MatMulNBits lists its columns one after another, except the group index."""
    given = [value for value in node.inputs[1:] if value.name]
    if node.input(4) is not None or not all(can_rewrite(value) and value.rank for value in given):
        return None
    if node.attr("weight_prepacked"):
        return None
    columns = node.attr("N")
    if not columns or any((value.static_shape or ())[0] % columns for value in given):
        return None
    layouts = tuple(
        (value.dtype, shape[0] // columns, shape[1:]) if (shape := value.static_shape) else None
        for value in node.inputs[1:]
    )
    return layouts, tuple(item for item in node.attribute_key() if item[0] != "N")


@SIBLINGS.rule(_NBITS, exact=True)
def merge_sibling_packed_matmuls(node: Node, build: Builder) -> Outcome:
    """MatMulNBits of one input become one and a Split, with their packed weights side by side."""
    group = _siblings(node, _packed_kind, (_NBITS,))
    if not group:
        return None
    widths = [other.attr("N") for other in group]
    constants = [
        _stacked([other.inputs[index] for other in group], 0, build) if value.name else None
        for index, value in enumerate(node.inputs)
        if index
    ]
    merged = build.like(node, node.inputs[0], *constants, N=sum(widths))
    return Lanes(merged, group, widths, -1, build).split()
