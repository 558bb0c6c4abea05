"""Which weights may give way to a node that computes them from other constants."""

from __future__ import annotations

from onnxfold.ir import Graph, Node, Value
from onnxfold.ops.traits import DEQUANTIZE, QUANTIZE
from onnxfold.rewrite import Context


def can_be_computed(weight: Value, context: Context) -> bool:
    return bool(weight.uses) and all(
        _is_plain(reader) and reader not in context.kept and not _must_be_stored(reader, index, context)
        for reader, index in weight.uses
    )


def _must_be_stored(reader: Node, index: int, context: Context) -> bool:
    """The target may say so. And a layer that it lacks is known, and lowered, by its stored weights."""
    return context.target.needs_constant(reader, index) or context.is_unwanted(reader)


def _is_plain(reader: Node) -> bool:
    """Tools know a quantized layer by its initializers, and a foreign body may see no outer value."""
    graph: Graph | None = reader.graph
    while graph is not None and not graph.is_foreign:
        graph = graph.parent
    return graph is None and bool(reader.op) and reader.op not in QUANTIZE | DEQUANTIZE
