"""Write the IR as protos."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnxfold.ir import dtypes
from onnxfold.ir.attributes import encode_attribute, encode_text
from onnxfold.ir.graph import Graph
from onnxfold.ir.model import Model, canonical_domain
from onnxfold.ir.node import Node
from onnxfold.ir.tensor import ProtoTensor, Tensor
from onnxfold.ir.value import Value
from onnxfold.ir.value_types import complete_type, write_value_infos

TensorWriter = Callable[[Tensor, TensorProto], None]


def write_header(tensor: Tensor, into: TensorProto) -> None:
    """Fill in everything but the payload, and where it lies."""
    if tensor.header is None:
        into.data_type = tensor.dtype
        into.dims.extend(tensor.shape)
    else:
        payload = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")
        copy_fields(tensor.header, into, without=(*payload, "external_data", "data_location"))


def write_inline(tensor: Tensor, into: TensorProto) -> None:
    """Fill in a tensor with its payload."""
    if isinstance(tensor, ProtoTensor):
        into.CopyFrom(tensor.header)
        return
    write_header(tensor, into)
    if tensor.dtype == dtypes.STRING:
        into.string_data.extend(map(encode_text, tensor.numpy().flat))
    else:
        into.raw_data = b"".join(tensor.chunks())


def model_to_proto(model: Model, write_tensor: TensorWriter = write_inline) -> ModelProto:
    """Return a new proto. `write_tensor` fills in each initializer and tensor attribute, but its name."""
    proto = ModelProto()
    copy_fields(model.proto, proto, without=("graph", "functions", "opset_import"))
    if model.ir_version != model.proto.ir_version:
        proto.ir_version = model.ir_version
    added = dict(model.opsets)
    for entry in model.proto.opset_import:
        domain = canonical_domain(entry.domain)
        if domain in model.opsets:
            proto.opset_import.append(entry)
            proto.opset_import[-1].version = model.opsets[domain]
            added.pop(domain, None)
    for domain, version in added.items():
        proto.opset_import.add(domain=domain, version=version)
    proto.functions.extend(model.functions.values())
    GraphWriter(write_tensor, model.rewritten, model.ir_version).graph(model.graph, proto.graph)
    return proto


def copy_fields(source: Message, into: Message, without: Collection[str], large: bool = True) -> None:
    """Copy a message, unknown fields included. Fields left out that may be `large` are not copied first."""
    if large and not len(UnknownFieldSet(source)):
        with suppress(UnicodeDecodeError):  # Free text that is not UTF-8 can be copied, but not set.
            _copy_known_fields(source, into, without)
            return
    into.CopyFrom(source)
    for name in without:
        into.ClearField(name)


def _copy_known_fields(source: Message, into: Message, without: Collection[str]) -> None:
    for field in source.DESCRIPTOR.fields:
        if field.name in without:
            continue
        if not field.has_presence:
            getattr(into, field.name).MergeFrom(getattr(source, field.name))
        elif source.HasField(field.name):
            if field.message_type:
                getattr(into, field.name).CopyFrom(getattr(source, field.name))
            else:
                setattr(into, field.name, getattr(source, field.name))


class GraphWriter:
    """Writes graphs and nodes under the names that their values have now."""

    def __init__(
        self, write_tensor: TensorWriter = write_inline, rewritten: bool = False, ir_version: int = 4
    ) -> None:
        self._write_tensor = write_tensor
        self._rewritten = rewritten
        self._ir_version = ir_version

    def graph(self, graph: Graph, into: GraphProto) -> None:
        if graph.proto is None:
            into.name = "body"
        else:
            ours = ["node", "initializer", "sparse_initializer", "input", "output"]
            copy_fields(graph.proto, into, without=[*ours, "value_info"] if self._rewritten else ours)
        inputs = list(graph.inputs)
        if self._rewritten and self._ir_version < 4 and graph.owner is None:
            inputs = list(dict.fromkeys([*inputs, *graph.initializers]))
        for value in inputs:
            self._interface(value, value.declared, into.input.add())
        for value in graph.initializers:
            self._initializer(value, into)
        for node in graph:
            self.node(node, into.node.add())
        for value, info in zip(graph.outputs, graph.output_infos, strict=True):
            self._interface(value, info, into.output.add())
        if self._rewritten:
            write_value_infos(graph, into)

    def _interface(self, value: Value, declared: Any, into: Any) -> None:
        if declared is not None:
            into.CopyFrom(declared)
        into.name = value.name
        if self._rewritten:
            complete_type(value, into)

    def _initializer(self, value: Value, into: GraphProto) -> None:
        if isinstance(value.stored, Tensor):
            tensor = into.initializer.add()
            self._write_tensor(value.stored, tensor)
            tensor.name = value.name
        elif value.stored is not None:
            into.sparse_initializer.append(value.stored)
            into.sparse_initializer[-1].values.name = value.name

    def node(self, node: Node, into: NodeProto) -> None:
        source, overrides = node.proto, node.overrides
        if source is None:
            if node.operator.domain:
                into.domain = node.operator.domain
        elif overrides:
            copy_fields(source, into, without=("input", "output", "attribute"), large=bool(node.subgraphs))
        else:
            into.CopyFrom(source)
            del into.input[:], into.output[:]
        into.op_type = node.operator.name
        if node.name != into.name:
            into.name = node.name
        into.input.extend([value.name for value in node.inputs])
        into.output.extend([value.name for value in node.outputs])
        if overrides:
            kept = {attribute.name: attribute for attribute in source.attribute} if source else {}
            for name in kept | overrides:
                if name not in overrides:
                    into.attribute.append(kept[name])
                elif overrides[name] is not None:
                    self._attribute(node, overrides[name], kept.get(name), into.attribute.add(name=name))

    def _attribute(self, node: Node, value: Any, source: AttributeProto | None, into: AttributeProto) -> None:
        holds_graphs = isinstance(value, tuple) and any(isinstance(item, Graph) for item in value[:1])
        if not (holds_graphs or isinstance(value, Tensor | Graph)):
            schema = node.operator.schema
            spec = schema.attributes.get(into.name) if schema else None
            encode_attribute(into, value, int(spec.type) if spec else source.type if source else None)  # type: ignore[call-overload]
            return
        if source is not None:
            copy_fields(source, into, without=("t", "g", "graphs"), large=not isinstance(value, Tensor))
        if isinstance(value, Tensor):
            into.type = AttributeProto.TENSOR
            self._write_tensor(value, into.t)
        elif isinstance(value, Graph):
            into.type = AttributeProto.GRAPH
            self.graph(value, into.g)
        else:
            into.type = AttributeProto.GRAPHS
            for graph in value:
                self.graph(graph, into.graphs.add())
