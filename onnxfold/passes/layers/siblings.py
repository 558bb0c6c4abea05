"""Layers that read one input, such as the query, key and value projections, run as one wider layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.traits import UNARY
from onnxfold.passes.common.matching import keeps_shape, operand_orders, with_constant
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layers.linear import as_row, bias_of, is_plain_conv, matrix, read_dense, stage_dense
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass
from onnxfold.rewrite.rounding.learned import LAYERS

_MAX_READERS = 128
_MAX_BRANCH_NODES = 4
_ONE_BLOCK = 3  # Layers: query, key and value.
_FEW_ROWS = 256  # In each item of a batch.
# The merged weights are in memory at once while they are written.
_MAX_BYTES = 256 * 2**20
_NBITS = "com.microsoft::MatMulNBits"
SIBLINGS = define_pass(
    "merge-siblings", Phase.COMPACT, "Compute layers that read one input as one layer and a Split."
)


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


def _sibling_products(
    node: Node, kind: Callable[[Node], Hashable | None], ops: Sequence[str], build: Builder
) -> list[Node]:
    """Leave apart those that serve one block after another, as a decoder's views of its encoder do."""
    group, shape = _siblings(node, kind, ops), node.inputs[0].shape
    if len(group) <= _ONE_BLOCK or not build.target.is_slow_at("split-long-sequence"):
        return group
    rows = [size if isinstance(size, int) else math.inf for size in shape[1:-1]] if shape else [math.inf]
    return [] if math.prod(rows) > _FEW_ROWS and _have_layers_between(group) else group


def _have_layers_between(group: Sequence[Node]) -> bool:
    node, members = group[0], set(group)
    while (node := node.next) is not group[-1]:
        if node.op in LAYERS and node not in members and node.inputs[1].const is not None:
            return True
    return False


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
    group = _sibling_products(node, _dense_kind, ("MatMul", "Gemm"), build)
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
    group = _sibling_products(node, _integer_kind, (node.op,), build)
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
    group = _sibling_products(node, _packed_kind, (_NBITS,), build)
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


class Lanes:
    """Values side by side in `merged`, along a negative axis. They share their next steps, then split."""

    def __init__(
        self, merged: Value, layers: Sequence[Node], widths: Sequence[int], axis: int, build: Builder
    ) -> None:
        self._merged = merged
        self._values = [layer.output for layer in layers]
        self._widths = list(widths)
        self._axis = axis
        self._build = build
        self._saved = len(layers) - 2  # One layer and the Split are new.

    def split(self) -> dict[Value, Value] | None:
        """Return the replacement of each lane, if the graph gets smaller."""
        if self._merged.rank is None and self._build.opset < 11:
            return None
        while (
            self._take_unary() or self._take_shared_scale() or any(map(self._take_constants, ("Mul", "Add")))
        ):
            pass
        if self._parts_integer_layer() or (self._saved < 1 and not self._all_split_into_heads()):
            return None
        return dict(zip(self._values, self._build.split(self._merged, self._widths, self._axis), strict=True))

    def _parts_integer_layer(self) -> bool:
        """Tell whether the Split would come between an integer product and its scale."""
        is_unscaled = self._merged.made_by("MatMulInteger", "Cast") is not None
        is_scaled_next = any(value.sole_user("Cast", "Mul") for value in self._values)
        return is_unscaled and is_scaled_next and self._build.target.fuses("integer-layer")

    def _readers(self, *ops: str) -> list[Node]:
        """Return each lane's only reader, or nothing unless all lanes have one of the same operator."""
        found = [reader for value in self._values if (reader := value.sole_user(*ops)) is not None]
        alike = len(set(found)) == len(self._values) and len({reader.op for reader in found}) == 1
        return found if alike else []

    def _advance(self, merged: Value, readers: Sequence[Node | None]) -> bool:
        self._merged = merged
        self._values = [v if r is None else r.output for v, r in zip(self._values, readers, strict=True)]
        self._saved += sum(reader is not None for reader in readers) - 1
        return True

    def _take_unary(self) -> bool:
        readers = self._readers(*UNARY)
        if len({(reader.attribute_key(), *reader.inputs[1:]) for reader in readers}) != 1:
            return False
        if not all(value.const is not None or not value.name for value in readers[0].inputs[1:]):
            return False
        return self._advance(self._build.like(readers[0], self._merged, *readers[0].inputs[1:]), readers)

    def _take_constants(self, op: str) -> bool:
        """Lanes without such a node get a neutral operand."""
        if self._axis != -1 or self._values[0].dtype not in dtypes.FLOATS:
            return False
        readers: list[Node | None] = []
        rows: list[Array] = []
        for value, width in zip(self._values, self._widths, strict=True):
            reader = value.sole_user(op)
            operands = with_constant(reader)
            row = (
                as_row(operands[1], width)
                if operands is not None and keeps_shape(operands[1], value)
                else None
            )
            readers.append(None if row is None else reader)
            rows.append(np.full(width, 1.0 if op == "Mul" else -0.0) if row is None else row)
        # A lone factor is better off in the weights, where it can still go after the merge.
        if sum(reader is not None for reader in readers) < (len(readers) if op == "Mul" else 1):
            return False
        operand = self._build.const(np.concatenate(rows), self._values[0].dtype, stem=op.lower())
        return self._advance(self._build.op(op, self._merged, operand), readers)

    def _take_shared_scale(self) -> bool:
        """Dynamic quantization multiplies each lane by `input scale * constant`."""
        readers = self._readers("Mul") if self._axis == -1 else []
        shared, rows = set(), []
        for reader, value, width in zip(readers, self._values, self._widths, strict=False):
            factor = next(other for own, other in operand_orders(reader) if own is value)
            operands = with_constant(factor.made_by("Mul"))
            if operands is None or operands[0].shape != () or (row := as_row(operands[1], width)) is None:
                return False
            if not keeps_shape(factor, value):
                return False
            shared.add(operands[0])
            rows.append(row)
        if len(shared) != 1:
            return False
        build = self._build
        scale = build.op("Mul", shared.pop(), build.const(np.concatenate(rows), stem="scale"))
        return self._advance(build.op("Mul", self._merged, scale), readers)

    def _all_split_into_heads(self) -> bool:
        """Equal Reshapes after a Split are merged later, which pays for the Split."""
        readers = self._readers("Reshape")
        if self._saved < 0 or len({reader.inputs[1] for reader in readers}) != 1:
            return False
        heads = (readers[0].output.shape or ())[-2:]
        return len(heads) == 2 and all(heads[0] * heads[1] == width for width in self._widths)
