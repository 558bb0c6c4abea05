"""Which weights may give way to a node that computes them from other constants."""

from __future__ import annotations

from onnxfold.ir import Graph, Node, Value
from onnxfold.ops.traits import DEQUANTIZE, QUANTIZE
from onnxfold.rewrite import Context


def can_be_computed(weight: Value, context: Context) -> bool:
    return bool(weight.uses) and all(_is_plain(r) and r not in context.kept for r, _ in weight.uses)


def _is_plain(reader: Node) -> bool:
    """Tools know a quantized layer by its initializers, and a foreign body may see no outer value."""
    graph: Graph | None = reader.graph
    while graph is not None and not graph.is_foreign:
        graph = graph.parent
    return graph is None and bool(reader.op) and reader.op not in QUANTIZE | DEQUANTIZE
