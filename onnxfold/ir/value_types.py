"""What is inferred about values, as type protos."""

from __future__ import annotations

from onnx import GraphProto, TypeProto, ValueInfoProto

from onnxfold.ir.graph import Graph
from onnxfold.ir.value import Value


def inferred_type(value: Value) -> TypeProto | None:
    """Return the value's type, with symbolic dims left blank; None if the type is unknown."""
    if value.container is not None or not value.dtype:
        return value.container
    proto = TypeProto()
    proto.tensor_type.elem_type = value.dtype
    if value.shape is not None:
        shape = proto.tensor_type.shape
        shape.SetInParent()
        for dim in value.shape:
            if isinstance(dim, int):
                shape.dim.add(dim_value=dim)
            else:
                shape.dim.add()
    return proto


def complete_type(value: Value, info: ValueInfoProto) -> None:
    """Give an input or output that declares no type the inferred one."""
    if not info.HasField("type") and (proto := inferred_type(value)) is not None:
        info.type.CopyFrom(proto)


def write_value_infos(graph: Graph, into: GraphProto) -> None:
    """Describe the inner values of a rewritten graph."""
    for node in graph:
        for value in node.outputs:
            if not value.name or value.is_output:
                continue
            if (proto := inferred_type(value)) is not None:
                into.value_info.add(name=value.name, type=proto)
            elif value.declared is not None:
                # Runtimes have no other source for the type of an unknown operator's output.
                into.value_info.append(value.declared)
                into.value_info[-1].name = value.name
