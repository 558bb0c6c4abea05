"""Follow what would happen after an If, had it taken a given branch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

from onnxfold.infer.facts import refine_shape
from onnxfold.ir import Graph, Node, Value

_MAX_NODES = 100


def fails_after(
    node: Node, branch: Graph, infer: Callable[[Node], bool], fails: Callable[[Node], bool]
) -> bool:
    """Infer the readers of an If with one branch's shapes, look for one that fails, and undo it all."""
    saved = {value: (value.shape, value.symbolic) for value in node.outputs}
    waiting: dict[Node, None] = {}
    budget = _MAX_NODES

    def wake_readers(values: list[Value]) -> None:
        readers = (reader for value in values for reader, _ in value.uses)
        holders = (reader.within(node.graph) for reader in islice(readers, _MAX_NODES))
        waiting.update((holder, None) for holder in holders if holder is not None and holder.op)

    try:
        for value, result in zip(node.outputs, branch.outputs, strict=False):
            refine_shape(value, result.shape)
        wake_readers(node.outputs)
        while waiting:
            reader = min(waiting, key=lambda other: other.order)
            del waiting[reader]
            inner = list(islice(reader.walk(), budget + 1))
            budget -= len(inner)
            if budget < 0:
                return False
            for value in (v for n in inner for v in (*n.outputs, *(n.graph.inputs if not n.op else ()))):
                saved.setdefault(value, (value.shape, value.symbolic))
            if infer(reader):
                wake_readers(reader.outputs)
            if fails(reader):
                return True
        return False
    finally:
        for value, (shape, symbolic) in saved.items():
            value.shape, value.symbolic = shape, symbolic
