"""Where dims can be had from: the values that hold them, and the tensors whose shapes have them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import islice

from onnxfold.ir import Dim, Graph, Node, Shape, Value, dtypes
from onnxfold.ir.dim import Poly
from onnxfold.ops.traits import SHAPE_READERS

# Bounds on each look-up, so that the work stays linear in the nodes.
_MAX_CANDIDATES = 12
_MAX_STEPS_UPSTREAM = 200

Key = tuple[int, Shape | None, Shape | None]


def key_of(value: Value) -> Key:
    return value.dtype, value.shape, value.symbolic


def _exists(value: Value) -> bool:
    return value.producer is None or value.producer.attached


class _Index:
    def __init__(self) -> None:
        self._entries: dict[Hashable, dict[Value, None]] = {}

    def add(self, key: Hashable, value: Value) -> None:
        self._entries.setdefault(key, {})[value] = None

    def get(self, key: Hashable) -> list[Value]:
        entries = self._entries.get(key)
        while entries:
            found = list(islice(entries, _MAX_CANDIDATES))
            gone = [value for value in found if not _exists(value)]
            if not gone:
                return found
            for value in gone:
                del entries[value]
        return []


class Catalog:
    """Filled as nodes are visited. Facts may have moved on since, so each look-up checks them again."""

    def __init__(self) -> None:
        self._equal = _Index()
        self._lists = _Index()
        self._tensors = _Index()
        self._traced: set[tuple[Dim, Value]] = set()
        self._has_looked_ahead = False

    def add(self, value: Value) -> None:
        self._equal.add(key_of(value), value)
        if value.rank == 1 and value.dtype == dtypes.INT64:
            for dim in value.symbolic or ():
                if isinstance(dim, Poly):
                    self._lists.add(dim, value)

    def add_measured(self, tensor: Value) -> None:
        """Note a tensor that a Shape reads, and the earliest one upstream that could stand in for it."""
        for dim in tensor.shape or ():
            if isinstance(dim, Poly) and (dim, tensor) not in self._traced:
                self._traced.add((dim, tensor))
                if not any(_is_free_to_measure(other) for other in self._tensors.get(dim)):
                    self._tensors.add(dim, _upstream(tensor, dim))
                self._tensors.add(dim, tensor)

    def look_ahead(self, graph: Graph) -> None:
        """Note, once, what later nodes measure. A second run would know it from its earlier phases."""
        if not self._has_looked_ahead:
            self._has_looked_ahead = True
            for node in graph.all_nodes():
                if node.op == "Shape" and node.inputs:
                    self.add_measured(node.inputs[0])

    def equal_to(self, key: Key) -> Iterator[Value]:
        return (value for value in self._equal.get(key) if key_of(value) == key)

    def lists_with(self, dim: Dim, reader: Node) -> list[Value]:
        """Return the int64 lists that hold the dim, and that the node can read."""
        return [v for v in self._lists.get(dim) if dim in (v.symbolic or ()) and reader.can_read(v)]

    def tensors_with(self, dim: Dim, reader: Node) -> list[Value]:
        """Return the tensors that have the dim, and that the node can read."""
        return [v for v in self._tensors.get(dim) if dim in (v.shape or ()) and reader.can_read(v)]


def data_readers(tensor: Value) -> int:
    """Count the readers that need more than the shape, up to a few."""
    return sum(reader.op not in SHAPE_READERS for reader, _ in islice(tensor.uses, _MAX_CANDIDATES))


def _is_free_to_measure(tensor: Value) -> bool:
    """Tell whether one more reader keeps no operators from merging, here or in a runtime."""
    return tensor.producer is None or data_readers(tensor) > 1


def _upstream(tensor: Value, dim: Dim) -> Value:
    best = current = tensor
    for _ in range(_MAX_STEPS_UPSTREAM):
        inputs = current.producer.inputs[:_MAX_CANDIDATES] if current.producer else []
        source = next((value for value in inputs if dim in (value.shape or ())), None)
        if source is None:
            break
        # A tensor that is made only to be measured need not be made at all.
        if _is_free_to_measure(source) or not data_readers(best) or (best is current and len(best.uses) == 1):
            best = source
        current = source
    return best
