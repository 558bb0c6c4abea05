"""ONNX's own inference for one node. It is no proof, but serves as an estimate and as a second opinion."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import NodeProto, TensorProto, TypeProto, checker, helper, shape_inference

from onnxfold.ir import Node, Value
from onnxfold.ir.to_proto import GraphWriter, write_inline
from onnxfold.ir.value import MAX_SYMBOLIC_SIZE
from onnxfold.ir.value_types import inferred_type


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
