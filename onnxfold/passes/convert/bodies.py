"""Find the function that defines an operator in its schema."""

from __future__ import annotations

from onnx import FunctionProto, NodeProto

from onnxfold.ir import Node
from onnxfold.ir.to_proto import GraphWriter
from onnxfold.passes.common.schema_bodies import operand_type, why_body_differs


def schema_body(node: Node) -> FunctionProto | None:
    """Return the body for the oldest opset that has one. Some depend on the node's attributes and types."""
    schema = node.operator.schema
    if schema is None or why_body_differs(node):
        return None
    if schema.function_opset_versions:  # type: ignore[attr-defined]
        oldest = min(schema.function_opset_versions)  # type: ignore[attr-defined]
        return FunctionProto.FromString(schema.get_function_with_opset_version(oldest))  # type: ignore[attr-defined]
    versions = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not versions or not all(value.dtype or value.container or not value.name for value in node.inputs):
        return None
    proto = NodeProto()
    GraphWriter().node(node, proto)
    types = [operand_type(value).SerializeToString() for value in node.inputs]
    body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        min(versions), proto.SerializeToString(), types
    )
    if not body:
        return None
    function = FunctionProto.FromString(body)
    # It lists every output of the schema, and defines only those that this node has.
    defined = {name for inner in function.node for name in inner.output}
    function.output[:] = [name if name in defined else function.input[0] for name in function.output]
    return function
