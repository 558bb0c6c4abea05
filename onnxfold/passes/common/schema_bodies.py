"""Ask ONNX for an operator's function body, and tell where that body is not the operator."""

from __future__ import annotations

from typing import Any

from onnx import FunctionProto, NodeProto, TypeProto

from onnxfold.ir import Node, dtypes
from onnxfold.ir.to_proto import GraphWriter
from onnxfold.ir.value_types import inferred_type


def body_at(schema: Any, version: int, node: Node) -> FunctionProto:
    """Return the body written for this opset. It may depend on the node's attributes and types."""
    if version in schema.function_opset_versions:
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    proto = NodeProto()
    GraphWriter().node(node, proto)
    types = [(inferred_type(value) or TypeProto()).SerializeToString() for value in node.inputs]
    make = schema.get_context_dependent_function_with_opset_version
    return FunctionProto.FromString(make(version, proto.SerializeToString(), types))


def has_typed_inputs(node: Node) -> bool:
    return all(value.dtype or value.container for value in node.inputs if value.name)


def why_body_differs(node: Node) -> str | None:
    dtype = node.inputs[0].dtype if node.inputs else dtypes.UNKNOWN
    if node.op == "Celu" and node.attr("alpha") <= 0:
        return "ONNX's function body holds only for a positive alpha"
    if node.op == "Shrink" and dtype in dtypes.INTEGERS and (node.attr("lambd") % 1 or node.attr("bias") % 1):
        return "ONNX's function body rounds its attributes to integers"
    if node.op == "Range" and dtype not in (dtypes.FLOAT, dtypes.INT16) and not _counts_by_one(node):
        return "ONNX's function body counts the elements in float32"
    if node.op == "ReduceL2" and dtype == dtypes.DOUBLE:
        return "ONNX's function body takes the root in float32"
    return None


def _counts_by_one(node: Node) -> bool:
    """Float32 then counts exactly as far as a Loop can be waited for."""
    return node.inputs[0].dtype in dtypes.INTEGERS and node.inputs[2].scalar in (1, -1)


def schema_body(node: Node) -> FunctionProto | None:
    """Return the body for the oldest opset that has one. Some depend on the node's attributes and types."""
    schema: Any = node.operator.schema  # Its stubs lack the calls that are needed here.
    if schema is None or why_body_differs(node):
        return None
    if schema.function_opset_versions:
        return body_at(schema, min(schema.function_opset_versions), node)
    versions = schema.context_dependent_function_opset_versions
    if not versions or not has_typed_inputs(node):
        return None
    function = body_at(schema, min(versions), node)
    if not function.ByteSize():
        return None
    # It lists every output of the schema, and defines only those that this node has.
    defined = {name for inner in function.node for name in inner.output}
    function.output[:] = [name if name in defined else function.input[0] for name in function.output]
    return function
