"""Names for new values and nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from onnxfold.ir import Graph


class NameSupply:
    """Hands out names that the source never used, so that one name never means two contents."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {value.name for inner in graph.graphs() for value in inner.values()}
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        stem = stem.rstrip("0123456789").removesuffix("__") if "__" in stem else stem
        while True:
            self._counts[stem] += 1
            name = f"{stem}__{self._counts[stem]}"
            if name not in self._taken:
                return name

    def separate(self, graph: Graph, bodies: Iterable[Graph] = ()) -> None:
        """Make value names unique across all graphs, so that values can move between them.

        The inputs and outputs of `graph`, and of these of its bodies, keep their names.
        """
        interface = {value for inner in (graph, *bodies) for value in (*inner.inputs, *inner.outputs)}
        seen = {value.name for value in interface}
        for inner in graph.graphs():
            for value in inner.values():
                if value.name in seen and value not in interface:
                    value.name = self.fresh(value.name)
                seen.add(value.name)


def separate_node_names(graph: Graph) -> None:
    """Make node names unique within a graph, as onnxruntime demands."""
    taken = {node.name for node in graph}
    repeats: Counter[str] = Counter()
    for node in graph:
        stem = node.name
        repeats[stem] += 1
        if stem and repeats[stem] > 1:
            while (name := f"{stem}_{repeats[stem]}") in taken:
                repeats[stem] += 1
            node.name = name
            taken.add(name)
