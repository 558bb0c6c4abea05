"""ONNX's own inference for one node. It is no proof, but serves as an estimate and as a second opinion."""

from __future__ import annotations

from onnx import NodeProto, TensorProto, checker, helper, shape_inference

from onnxfold.ir import Node, Value
from onnxfold.ir.to_proto import GraphWriter, write_inline
from onnxfold.ir.value import MAX_SYMBOLIC_SIZE
from onnxfold.ir.value_types import inferred_type


def shapes_by_onnx(node: Node) -> dict[Value, tuple[int, ...]]:
    """Return the static shapes that ONNX finds for the outputs; raise InferenceError if it objects."""
    op = node.operator
    given = [value for value in node.inputs if value.name]
    types = {value.name: found for value in given if (found := inferred_type(value)) is not None}
    if op.schema is None or node.subgraphs or any(value.name not in types for value in given):
        return {}
    data: dict[str, TensorProto] = {}
    for value in given:
        if value.const is not None and value.const.size <= MAX_SYMBOLIC_SIZE:
            write_inline(value.const, data.setdefault(value.name, TensorProto()))
    proto = NodeProto()
    GraphWriter().node(node, proto)
    opsets = [helper.make_opsetid(op.domain, op.opset)]
    try:
        results = shape_inference.infer_node_outputs(op.schema, proto, types, data, None, opsets)
    except checker.ValidationError:
        return {}  # Not a matter of shapes.
    tensors = {value: results[value.name].tensor_type for value in node.outputs if value.name in results}
    return {
        value: tuple(dim.dim_value for dim in tensor.shape.dim)
        for value, tensor in tensors.items()
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }
