"""Read and stage layers with constant weights: one view of a MatMul or Gemm, and the parts of a Conv."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.passes.common.matching import keeps_shape, with_constant
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.scales.scaling import limits_of
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

_WEIGHT_TYPES = (dtypes.FLOAT, dtypes.DOUBLE, dtypes.FLOAT16)


class Dense(NamedTuple):
    """`x @ weight + bias`, where `transposed` weights are stored as [outputs, inputs]."""

    x: Value
    weight: Value
    transposed: bool
    bias: Array | None
    inputs: int
    outputs: int


def read_dense(node: Node) -> Dense | None:
    """Read a MatMul or a plain Gemm of floats, whose weights may be changed."""
    x, weight, bias = node.inputs[0], node.inputs[1], node.input(2)
    if weight.const is None or weight.rank != 2 or weight.dtype not in _WEIGHT_TYPES or not weight.const.size:
        return None
    if node.attr("transA") or node.attr("alpha", 1) != 1 or not can_rewrite(weight) or is_quantized(node):
        return None
    transposed = bool(node.attr("transB"))
    inputs, outputs = weight.const.shape[::-1] if transposed else weight.const.shape
    row = None if bias is None else as_row(bias, outputs)
    if bias is not None and (row is None or node.attr("beta") != 1):
        return None
    return Dense(x, weight, transposed, row, inputs, outputs)


def dense_before(value: Value) -> Dense | None:
    """Read the layer that computes a value for one reader alone, with the Add of its bias."""
    node = value.sole_producer("MatMul", "Gemm", "Add")
    if node is None:
        return None
    if node.op != "Add":
        return read_dense(node)
    operands = with_constant(node)
    product = None if operands is None else operands[0].sole_producer("MatMul")
    if operands is None or product is None:
        return None
    dense = read_dense(product) if keeps_shape(*operands[::-1]) else None
    bias = None if dense is None else as_row(operands[1], dense.outputs)
    return None if dense is None or bias is None else dense._replace(bias=bias)


def as_row(value: Value, width: int) -> Array | None:
    """Return a constant that varies along its last axis alone as a vector of this width."""
    const = value.const
    if const is None or const.size not in (1, width) or const.shape[-1:] not in ((), (const.size,)):
        return None
    return np.broadcast_to(const.numpy().reshape(-1), width)


def matrix(array: Array, dense: Dense) -> Array:
    """Return the layer's weights as [inputs, outputs]."""
    return array.T if dense.transposed else array


def stage_dense(x: Value, weight: Value, bias: Array | None, build: Builder) -> Value:
    """Stage `x @ weight + bias`."""
    if bias is None:
        return build.op("MatMul", x, weight)
    row = build.const(bias, weight.dtype, stem="bias")
    return (
        build.op("Gemm", x, weight, row)
        if x.rank == 2
        else build.op("Add", build.op("MatMul", x, weight), row)
    )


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
