"""ONNX's own inference, for one node or the whole source. It is no proof, but serves as an estimate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, checker, helper, shape_inference

from onnxfold.ir import Node, Value
from onnxfold.ir.model import walk_protos
from onnxfold.ir.operators import DEFAULT_DOMAINS
from onnxfold.ir.to_proto import GraphWriter, write_inline
from onnxfold.ir.value import MAX_SYMBOLIC_SIZE
from onnxfold.ir.value_types import Sizes, inferred_type, sizes_in

_REFUSALS = (shape_inference.InferenceError, checker.ValidationError, EncodeError, ValueError, RuntimeError)


def types_by_onnx(
    node: Node, opsets: Mapping[str, int], operand_size: int, shown: Mapping[Value, TypeProto] | None = None
) -> dict[Value, TypeProto]:
    """Return the types that ONNX finds for the outputs; raise InferenceError if it objects.

    It gets to see the constants that have fewer than `operand_size` elements. Of the inputs in `shown`
    it sees only that type.
    """
    shown = shown or {}
    # A staged value's name may not be unique yet.
    inputs = {f"i{index}": value for index, value in enumerate(node.inputs) if value.name}
    outputs = {f"o{index}": value for index, value in enumerate(node.outputs) if value.name}
    types = {
        name: found
        for name, value in inputs.items()
        if (found := shown.get(value) or inferred_type(value)) is not None
    }
    if node.operator.schema is None or len(types) < len(inputs):
        return {}
    proto = NodeProto()
    GraphWriter().node(node, proto)
    proto.input[:] = [f"i{index}" if value.name else "" for index, value in enumerate(node.inputs)]
    proto.output[:] = [f"o{index}" if value.name else "" for index, value in enumerate(node.outputs)]
    data: dict[str, TensorProto] = {}
    for name, value in inputs.items():
        if value.const is not None and value.const.size < operand_size and value not in shown:
            write_inline(value.const, data.setdefault(name, TensorProto()))
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        results = shape_inference.infer_node_outputs(node.operator.schema, proto, types, data, None, imports)
    except checker.ValidationError:
        return {}  # Not a matter of types or shapes.
    return {value: results[name] for name, value in outputs.items() if name in results}


def shapes_by_onnx(node: Node) -> dict[Value, tuple[int, ...]]:
    """Return the static shapes among `types_by_onnx`, for a node without bodies."""
    opsets = {node.operator.domain: node.operator.opset}
    types = {} if node.subgraphs else types_by_onnx(node, opsets, MAX_SYMBOLIC_SIZE + 1)
    tensors = {value: found.tensor_type for value, found in types.items()}
    return {
        value: tuple(dim.dim_value for dim in tensor.shape.dim)
        for value, tensor in tensors.items()
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }


class SourceView:
    """What onnx makes of the source. It takes a pass over the whole model, so ask rarely."""

    def __init__(self, source: ModelProto) -> None:
        self._source = source

    @cached_property
    def opset(self) -> int:
        imports = self._source.opset_import
        return max((entry.version for entry in imports if entry.domain in DEFAULT_DOMAINS), default=0)

    @cached_property
    def readers(self) -> dict[str, list[str]]:
        """The operators that read each name."""
        found: dict[str, list[str]] = {}
        for node in walk_protos(self._source.graph.node):
            for name in node.input:
                found.setdefault(name, []).append(node.op_type)
        return found

    @cached_property
    def is_accepted(self) -> bool:
        """Whether the checker's strict inference finds no fault."""
        try:
            shape_inference.infer_shapes(self._source, strict_mode=True)
        except _REFUSALS:
            return False
        return True

    @cached_property
    def _inferred(self) -> list[GraphProto]:
        try:
            return list(_graphs(shape_inference.infer_shapes(self._source).graph))
        except _REFUSALS:
            return []

    @cached_property
    def float16(self) -> set[str]:
        infos = [info for graph in self._inferred for info in (*graph.value_info, *graph.output)]
        return {info.name for info in infos if info.type.tensor_type.elem_type == TensorProto.FLOAT16}

    @cached_property
    def sizes(self) -> dict[str, Sizes]:
        """The sizes by value name. A name that several bodies use for different shapes has none."""
        found: dict[str, Sizes] = {}
        for graph in self._inferred:
            own = {info.name: sizes_in(info.type) for info in (*graph.input, *graph.output)}
            for info in graph.value_info:
                own[info.name] = sizes_in(info.type) or own.get(info.name, sizes_in(info.type))
            for name, sizes in own.items():
                found[name] = sizes if found.get(name, sizes) == sizes else None
        return found

    @cached_property
    def constants(self) -> set[str]:
        main = self._source.graph
        names = {tensor.name for graph in _graphs(main) for tensor in graph.initializer}
        return names.union(*[node.output for node in walk_protos(main.node) if node.op_type == "Constant"])


def _graphs(main: GraphProto) -> Iterator[GraphProto]:
    yield main
    for node in walk_protos(main.node):
        for attribute in node.attribute:
            yield from [attribute.g] if attribute.HasField("g") else attribute.graphs
