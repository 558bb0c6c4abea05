"""What is needed to ask ONNX for an operator's function body, and where that body is not the operator."""

from __future__ import annotations

from onnx import TypeProto, helper

from onnxfold.ir import Node, Value, dtypes


def operand_type(value: Value) -> TypeProto:
    if value.container is not None or not value.name:
        return value.container or TypeProto()
    sizes = None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(value.dtype, sizes)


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
