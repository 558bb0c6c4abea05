"""The versions of operators that onnxruntime cannot run, though it runs others."""

from __future__ import annotations

from onnxfold.ir import Model, Node, dtypes

# The first opset without a CPU kernel, as of onnxruntime 1.32.
_MISSING_FROM = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), 22),
    **dict.fromkeys(("Bernoulli", "Multinomial", "GlobalLpPool", "MaxRoiPool", "RoiAlign"), 22),
    "Swish": 25,
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"), 28),
    **dict.fromkeys(("Optional", "OptionalGetElement", "OptionalHasElement"), 28),
}
# The first opset with a CPU kernel for a type that older schemas allow too.
_PRESENT_FROM = {
    ("Clip", dtypes.DOUBLE): 12,
    ("GridSample", dtypes.DOUBLE): 20,
    **{("DepthToSpace", dtype): 11 for dtype in (dtypes.INT8, dtypes.UINT8)},
    **{(op, dtypes.DOUBLE): 8 for op in ("Max", "Min", "MaxPool")},
}


def loses_kernel(node: Node, opset: int) -> bool:
    """Tell whether the node would stop loading on the way down."""
    return bool(node.inputs) and opset < _PRESENT_FROM.get((node.op, node.inputs[0].dtype), 0) <= node.version


def first_without_kernel(model: Model, opset: int) -> tuple[Node, int] | None:
    """Return the node that would be the first to stop loading on the way up, and from which opset."""
    nodes = [node for node in model.graph.all_nodes() if model.opset < _MISSING_FROM.get(node.op, 0) <= opset]
    node = min(nodes, key=lambda node: _MISSING_FROM[node.op], default=None)
    return None if node is None else (node, _MISSING_FROM[node.op])


def overflows_float16(op: str, opset: int) -> bool:
    """At the opset of its function body, onnxruntime computes a float16 Softplus as `Log(Exp(x) + 1)`."""
    return op == "Softplus" and opset == 18
