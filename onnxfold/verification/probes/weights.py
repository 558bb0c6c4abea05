"""Weights that a run computes from the stored ones: widened, dequantized or transposed.

Left alone, onnxruntime computes them all before the first layer. Here each is made just before it is read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, helper

from onnxfold.ir import dtypes
from onnxfold.ops.traits import BROADCASTING, MOVING, REORDERING, SHAPE_READERS
from onnxfold.tuples import NamedTuple
from onnxfold.verification.probes.protos import all_graphs, all_nodes, bodies, copy_of, names_read

LARGE_BYTES = 32 << 20  # Fewer are not worth a changed copy of the model.
_VENDOR = "com.microsoft"
_KEEP_SIZE = BROADCASTING | REORDERING | {"Cast", "DequantizeLinear", "QuantizeLinear"}
_WIDTHS = {dtypes.DOUBLE: 8, dtypes.FLOAT: 4, dtypes.FLOAT16: 2, dtypes.BFLOAT16: 2}


class ComputedBytes(NamedTuple):
    total: int = 0
    folded: int = 0  # Those that a session with default options computes as it loads, and keeps.


class _Weight(NamedTuple):
    size: int
    dtype: int
    is_folded: bool = True  # The optimizer can make it a constant.


def computed_bytes(graph: GraphProto) -> ComputedBytes:
    """Estimate the computed weights that layers read on the CPU, which works on float16 as float32."""
    graphs = all_graphs(graph)
    stored = {name: weight for inner in graphs for name, weight in _stored(inner)}
    if 4 * sum(weight.size for weight in stored.values()) < LARGE_BYTES:
        return ComputedBytes()
    known, read = dict(stored), {}
    for node in (node for inner in graphs for node in inner.node):
        operands = {name: known[name] for name in node.input if name in known}
        if not operands or node.op_type in SHAPE_READERS or not node.output:
            continue
        if node.op_type in _KEEP_SIZE and all(name in known for name in node.input if name):
            largest = max(operands.values())
            is_folded = node.op_type != "DequantizeLinear" and all(w.is_folded for w in operands.values())
            known[node.output[0]] = _Weight(largest.size, _result_type(node, largest.dtype), is_folded)
            continue
        for name, weight in operands.items():
            if weight.dtype == dtypes.FLOAT16 and node.op_type not in MOVING:
                read[name] = weight._replace(dtype=dtypes.FLOAT)
            elif name not in stored:
                read.setdefault(name, weight)
    sizes = [(_WIDTHS.get(weight.dtype, 1) * weight.size, weight.is_folded) for weight in read.values()]
    return ComputedBytes(sum(size for size, _ in sizes), sum(size for size, is_folded in sizes if is_folded))


def _result_type(node: NodeProto, operand: int) -> int:
    if node.op_type == "Cast":
        return next((int(item.i) for item in node.attribute if item.name == "to"), operand)
    return dtypes.FLOAT if node.op_type == "DequantizeLinear" else operand


def _stored(graph: GraphProto) -> Iterator[tuple[str, _Weight]]:
    tensors = [(tensor.name, tensor) for tensor in graph.initializer]
    constants = (node for node in graph.node if node.op_type == "Constant")
    tensors += [(name, item.t) for node in constants for name in node.output for item in node.attribute]
    for name, tensor in tensors:
        yield name, _Weight(math.prod(tensor.dims), tensor.data_type)


def packed_bytes(graph: GraphProto) -> int:
    """Return the most that packing copies, or 0 if the model does as well without.

    MatMulNBits does not: it then widens its whole weight in each run, which takes ten times as long.
    """
    if all(node.op_type != "MatMulNBits" for node in graph.node):
        return 0
    stored = (weight for inner in all_graphs(graph) for _, weight in _stored(inner))
    return sum(_WIDTHS.get(weight.dtype, 1) * weight.size for weight in stored)


def with_float_activations(proto: ModelProto) -> ModelProto:
    """Return a copy whose packed layers do not round their inputs to 8 bits, which would blur all errors."""
    probe = copy_of(proto)
    for node in all_nodes(probe.graph):
        for item in node.attribute if node.op_type == "MatMulNBits" else ():
            if item.name == "accuracy_level":
                item.i = 1
    return probe


def with_weight_nodes(proto: ModelProto, first: bool) -> ModelProto:
    """Return a copy with the nodes that read only weights before all others, or after them.

    onnxruntime's default order goes back from the outputs, and turns to a node's earliest operand last. Its
    order by priority runs the earliest node that is ready. So each needs another placement to run them late.
    """
    graph = proto.graph
    nodes, others = list(graph.node), []
    stored = {tensor.name for tensor in graph.initializer}
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        if not bodies(node) and all(name in stored or name in makers for name in node.input if name):
            makers.update(dict.fromkeys(node.output, index))
        else:
            others.append(index)
    # Each waits for the first node that needs it.
    needed_at = dict.fromkeys(sorted({*range(len(nodes))}.difference(others)), len(nodes))
    for index in reversed(range(len(nodes))):
        for maker in (makers[name] for name in names_read(nodes[index]) if name in makers):
            needed_at[maker] = min(needed_at[maker], needed_at.get(index, index))
    order = [*needed_at, *others] if first else [*others, *sorted(needed_at, key=needed_at.__getitem__)]
    probe = copy_of(proto)
    del probe.graph.node[:]
    probe.graph.node.extend(nodes[index] for index in order)
    return probe


def multiply_without_transposing(proto: ModelProto) -> None:
    """Let each product with a large transposed weight read it where it lies, as the CPU's kernel can."""
    graph = proto.graph
    large = {
        tensor.name
        for tensor in graph.initializer
        if tensor.data_type == dtypes.FLOAT and len(tensor.dims) == 2
        if 4 * math.prod(tensor.dims) >= LARGE_BYTES
    }
    sources = {
        node.output[0]: node.input[0]
        for node in graph.node
        if _is_plain(node, "Transpose", 1) and node.input[0] in large
        if all(item.name == "perm" and item.ints == [1, 0] for item in node.attribute)
    }
    products = [
        node
        for node in graph.node
        if _is_plain(node, "MatMul", 2) and node.input[1] in sources and not node.attribute
    ]
    if not products:
        return
    freed = {node.input[1] for node in products}
    for node in products:
        node.domain, node.op_type, node.input[1] = _VENDOR, "FusedMatMul", sources[node.input[1]]
        node.attribute.append(helper.make_attribute("transB", 1))
    freed -= {info.name for info in graph.output} | {name for node in graph.node for name in names_read(node)}
    for index in reversed([i for i, node in enumerate(graph.node) if not freed.isdisjoint(node.output)]):
        del graph.node[index]
    if all(entry.domain != _VENDOR for entry in proto.opset_import):
        proto.opset_import.add(domain=_VENDOR, version=1)


def _is_plain(node: NodeProto, op: str, inputs: int) -> bool:
    is_standard = node.domain in ("", "ai.onnx") and node.op_type == op
    return is_standard and (len(node.input), len(node.output)) == (inputs, 1)
