"""Build the IR from protos: resolve names, sort nodes and refuse graphs that make no sense."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnxfold.errors import ModelError
from onnxfold.ir import dtypes
from onnxfold.ir.graph import Graph
from onnxfold.ir.model import Model, canonical_domain
from onnxfold.ir.node import Node
from onnxfold.ir.operators import Operator
from onnxfold.ir.tensor import ArrayTensor, ProtoTensor, Tensor
from onnxfold.ir.value import Value

TensorReader = Callable[[TensorProto], Tensor]
Scopes = list[dict[str, Value]]  # Innermost first.

_PLAIN_CONSTANTS: dict[str, Any] = {
    "value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64,
    "value_string": object, "value_strings": object,
}  # fmt: skip


class _NotYetDefinedError(Exception):
    """A name is read before any node defines it."""


def model_from_proto(proto: ModelProto, read_tensor: TensorReader = ProtoTensor) -> Model:
    """Return the IR of a proto, which is shared and never changed.

    `read_tensor` gets each initializer and each tensor attribute outside local functions.
    """
    model = Model(
        proto=proto,
        graph=Graph(proto.graph),
        ir_version=proto.ir_version,
        opsets={canonical_domain(entry.domain): entry.version for entry in proto.opset_import},
        functions={(canonical_domain(f.domain), f.name, f.overload): f for f in proto.functions},
    )
    model.graph = GraphReader(model, read_tensor).read(proto.graph, [])
    for node in [*model.graph, model.graph.sink]:
        node.attach()
    return model


class GraphReader:
    """Turns graph protos into graphs that are not yet attached."""

    def __init__(self, model: Model, read_tensor: TensorReader = ProtoTensor) -> None:
        self._model = model
        self._read_tensor = read_tensor
        self._operators: dict[tuple[str, str, str], Operator] = {}
        self._origins = 0

    def read(self, proto: GraphProto, outer: Scopes) -> Graph:
        try:
            return self._graph(proto, outer, sort=False)
        except _NotYetDefinedError:
            pass
        try:
            return self._graph(proto, outer, sort=True)
        except _NotYetDefinedError as missing:
            raise ModelError(f"the value {missing.args[0]!r} is read but never defined") from None

    def _graph(self, proto: GraphProto, outer: Scopes, sort: bool) -> Graph:
        graph = Graph(proto)
        scope: dict[str, Value] = {}
        scopes = [scope, *outer]
        for info in proto.input:
            _define(scope, graph.add_input(info.name)).declared = info
        self._initializers(proto, graph, scope, is_main=not outer)
        for node_proto in _sorted(proto.node) if sort else proto.node:
            graph.append(self._node(node_proto, graph, scopes, sort))
        graph.set_outputs([_look_up(scopes, info.name) for info in proto.output], proto.output)
        for info in proto.value_info:
            value = scope.get(info.name)
            if value is not None and value.declared is None:
                value.declared = info
        return graph

    def _initializers(self, proto: GraphProto, graph: Graph, scope: dict[str, Value], is_main: bool) -> None:
        # Annotations refer to these by name, so they must be neither merged nor removed.
        annotated = {e.value for a in proto.quantization_annotation for e in a.quant_parameter_tensor_names}
        payloads: list[tuple[str, Any]] = [(t.name, self._read_tensor(t)) for t in proto.initializer]
        payloads += [(sparse.values.name, sparse) for sparse in proto.sparse_initializer]
        for name, payload in payloads:
            value = scope.get(name)
            # Before IR 4 every initializer had to be an input, so being one meant nothing.
            overridable = value is not None and (self._model.ir_version >= 4 or not is_main)
            if value is None or value.stored is not None:
                value = _define(scope, Value(name, graph))
            value.stored = payload
            graph.initializers[value] = None
            if isinstance(payload, Tensor) and _is_readable(payload) and not overridable:
                value.set_const(payload)
                if name in annotated:
                    value.const = None

    def _node(self, proto: NodeProto, graph: Graph, scopes: Scopes, sort: bool) -> Node:
        key = (proto.op_type, proto.domain, proto.overload)
        op = self._operators.get(key) or self._operators.setdefault(key, self._model.operator(*key))
        scope = scopes[0]
        inputs = [
            (scope.get(name) or _look_up(scopes, name)) if name else Value("", graph)
            for name in proto.input[:]
        ]
        node = Node(op, graph, inputs, proto.name, proto)
        node.origin = self._origins
        self._origins += 1
        for attribute in proto.attribute[:]:  # Iterating ends in an exception, which costs more.
            kind = attribute.type
            if node.overrides and attribute.name in node.overrides:
                raise ModelError(f"the node {node.label!r} has the attribute {attribute.name!r} twice")
            if kind == AttributeProto.TENSOR:
                node.set_attribute(attribute.name, self._read_tensor(attribute.t))
            elif kind in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                single = kind == AttributeProto.GRAPH
                bodies = [
                    self._graph(g, scopes, sort) for g in ([attribute.g] if single else attribute.graphs)
                ]
                node.set_attribute(attribute.name, bodies[0] if single else tuple(bodies))
                node.adopt([*node.subgraphs, *bodies])
        for name in proto.output[:]:
            value = node.add_output(name)
            if name:
                _define(scope, value)
        if node.op == "Constant" and len(node.outputs) == 1 and (tensor := _constant_of(node)):
            node.output.set_const(tensor)
        return node


def _is_readable(tensor: Tensor) -> bool:
    return dtypes.is_known(tensor.dtype) and not (tensor.header and tensor.header.HasField("segment"))


def _constant_of(node: Node) -> Tensor | None:
    tensor = (node.overrides or {}).get("value")
    if isinstance(tensor, Tensor):
        return tensor if _is_readable(tensor) else None
    for name, value in node.attributes.items():
        if name in _PLAIN_CONSTANTS and isinstance(value, int | float | str | tuple):
            return ArrayTensor(np.array(value, _PLAIN_CONSTANTS[name]))
    return None


def _define(scope: dict[str, Value], value: Value) -> Value:
    if scope.setdefault(value.name, value) is not value:
        raise ModelError(f"the value {value.name!r} is defined twice")
    return value


def _look_up(scopes: Scopes, name: str) -> Value:
    for scope in scopes:
        if (value := scope.get(name)) is not None:
            return value
    raise _NotYetDefinedError(name)


def _names_read(node: NodeProto) -> Iterator[str]:
    """Yield the names that a node reads from its graph, through its subgraphs too."""
    yield from node.input
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            local = {name for inner in graph.node for name in inner.output}
            local.update(item.name for items in (graph.input, graph.initializer) for item in items)
            read = [name for inner in graph.node for name in _names_read(inner)]
            yield from (name for name in read + [info.name for info in graph.output] if name not in local)


def _sorted(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Put producers before their readers, moving as little as possible."""
    nodes = list(nodes)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = []
    for index, node in enumerate(nodes):
        needed = {producers[name] for name in _names_read(node) if name in producers}
        waiting.append(len(needed))
        for producer in needed:
            readers[producer].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise ModelError(f"the graph has a cycle, at or before the node {stuck.name or stuck.op_type!r}")
    return ordered
