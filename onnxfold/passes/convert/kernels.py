"""The newer versions of operators that onnxruntime cannot run, though it runs the older ones."""

from __future__ import annotations

from onnxfold.ir import Model, Node

# The first opset without a CPU kernel, as of onnxruntime 1.32.
_MISSING_FROM = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), 22),
    **dict.fromkeys(("Bernoulli", "Multinomial", "GlobalLpPool", "MaxRoiPool", "RoiAlign"), 22),
    "Swish": 25,
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"), 28),
    **dict.fromkeys(("Optional", "OptionalGetElement", "OptionalHasElement"), 28),
}


def first_without_kernel(model: Model, opset: int) -> tuple[Node, int] | None:
    """Return the node that would be the first to stop loading on the way up, and from which opset."""
    nodes = [node for node in model.graph.all_nodes() if model.opset < _MISSING_FROM.get(node.op, 0) <= opset]
    node = min(nodes, key=lambda node: _MISSING_FROM[node.op], default=None)
    return None if node is None else (node, _MISSING_FROM[node.op])
