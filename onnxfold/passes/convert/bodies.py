"""Find the function that defines an operator in its schema."""

from __future__ import annotations

from typing import Any

from onnx import FunctionProto

from onnxfold.ir import Node
from onnxfold.passes.common.schema_bodies import body_at, has_typed_inputs, why_body_differs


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
