"""Say when a higher opset would allow much more fusion. A glance at each anchor is enough for an estimate."""

from __future__ import annotations

from onnxfold.ir import Node
from onnxfold.passes.common.fusions import gates_hard_swish
from onnxfold.passes.common.opset_options import OpsetOptions
from onnxfold.passes.fuse.attention.scores import read_scores, read_weighted
from onnxfold.passes.fuse.formula import ARITHMETIC, sources
from onnxfold.passes.fuse.savings import FUSED_TYPES
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.rewrite import Context

# The opset that brought each operator, and the nodes that fusing it usually saves.
_GAINS = {
    "HardSwish": (14, 3),
    "LayerNormalization": (17, 8),
    "Gelu": (20, 4),
    "RMSNormalization": (23, 5),
    "Attention": (23, 7),
}
_LEAST_NODES = 20
_LEAST_SHARE = 0.1


def _spelt_out(node: Node) -> str | None:
    """Name the operator whose pattern this node seems to be the middle of."""
    if node.op == "Softmax":
        sizes = Sizes(assume=False)
        return "Attention" if read_weighted(node, sizes) and read_scores(node, sizes) else None
    if node.op == "Clip":
        return "HardSwish" if gates_hard_swish(node) else None
    path = list(sources(node.inputs[0], (*ARITHMETIC, "ReduceMean"), limit=5))
    if node.op == "Sqrt" and any(value.made_by("ReduceMean") for value in path):
        return "LayerNormalization" if any(value.made_by("Sub") for value in path) else "RMSNormalization"
    user = node.output.sole_user("Add", "Mul")
    is_gate = user is not None and any(value.scalar == 1 for value in user.inputs) and len(path) > 1
    return "Gelu" if node.op != "Sqrt" and is_gate else None


def suggest_higher_opset(context: Context) -> None:
    opset = context.model.opset
    if opset >= 23 or context.target.is_gate or context.options(OpsetOptions).opset:
        return
    nodes = context.model.graph.all_nodes()
    anchors = (node for node in nodes if node.op in ("Softmax", "Sqrt", "Erf", "Tanh", "Clip"))
    found = [
        _spelt_out(node)
        for node in anchors
        if node.inputs and node.outputs and node.output.dtype in FUSED_TYPES
    ]
    missing = [op for op in found if op is not None and _GAINS[op][0] > opset]
    saved = sum(_GAINS[op][1] for op in missing)
    if saved >= max(_LEAST_NODES, _LEAST_SHARE * len(nodes)):
        names = [op for op in _GAINS if op in missing]
        needed = _GAINS[names[-1]][0]
        context.note(
            f"--opset {needed} could remove roughly {round(saved, -1)} more nodes, with {', '.join(names)}."
        )
