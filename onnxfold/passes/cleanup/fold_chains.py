"""Chains of nodes that depend on constants alone, but stayed because a step's result is large."""

from __future__ import annotations

from collections import Counter

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import is_pure
from onnxfold.ops.traits import COPYING
from onnxfold.passes.cleanup.fold_cost import bytes_of, is_quantization, output_bytes
from onnxfold.tuples import NamedTuple

# Each reader searches anew, so these keep the work linear.
_MAX_DEPTH = 64
_MAX_NODES = 256
# A chain is computed in memory, where weights must not go.
_MAX_SOURCE_BYTES = 2**20
_MAX_BYTES = 2**26
# Weights that are cast, transposed or joined grow less than this.
_TABLE_GROWTH = 4


class Chain(NamedTuple):
    nodes: list[Node]  # In the graph's order.
    end: Value
    nbytes: int  # Of all results on the way.
    read: int  # The bytes of the constants that it starts from,
    freed: int  # and of those that would go with it.

    @property
    def growth(self) -> int:
        return bytes_of(self.end) - self.freed

    def is_table(self, small: int) -> bool:
        """Tell whether it comes from next to nothing, as masks and grids do, and so copies no weight."""
        is_seeded = self.read <= max(small, bytes_of(self.end) // _TABLE_GROWTH)
        return is_seeded and self.read - self.freed <= small


class Unfolded(dict[Value, int]):
    """The results of such nodes, noted as they are visited, with the length of the longest path to each."""

    def admits(self, node: Node, small: int) -> bool:
        """Note a node's outputs if it belongs to a chain, and tell whether it does."""
        for value in node.inputs:
            if value.const is None and value.name and value not in self:
                return False
        depth = 1 + max((self.get(value, 0) for value in node.inputs), default=0)
        is_link = _is_link(node) and (depth > 1 or output_bytes(node) > small)
        if is_link:
            self.update(dict.fromkeys(node.outputs, depth))
        return is_link

    def chain_to(self, end: Value, whole: bool = False) -> Chain | None:
        """Return what computes a value, short of a last broadcast. Mere repeats stay so, unless `whole`."""
        while (
            not whole and (spread := end.made_by("Expand", "Tile")) is not None and spread.inputs[0] in self
        ):
            end = spread.inputs[0]
        nodes = _nodes_before(end) if self[end] <= _MAX_DEPTH else None
        if not nodes:
            return None
        if (
            not whole
            and all(node.op in COPYING or node.op == "ConstantOfShape" for node in nodes)
            and not _shrinks(nodes, end)
        ):
            return None
        lost = Counter({end: len(end.uses)})
        for node in reversed(nodes):
            if all(lost[value] >= len(value.uses) for value in node.outputs):
                lost.update(node.inputs)
        sources = {value for node in nodes for value in node.inputs if value.const is not None}
        nbytes = sum(bytes_of(value) for node in nodes for value in node.outputs)
        read = sum(map(bytes_of, sources))
        if nbytes > _MAX_BYTES or read > _MAX_SOURCE_BYTES:
            return None
        return Chain(nodes, end, nbytes, read, sum(bytes_of(v) for v in sources if lost[v] == len(v.uses)))


def _shrinks(nodes: list[Node], end: Value) -> bool:
    return any(bytes_of(node.output) > bytes_of(end) for node in nodes)


def _is_link(node: Node) -> bool:
    if not node.inputs or node.subgraphs or not is_pure(node) or is_quantization(node):
        return False
    results = [value for value in node.outputs if value.name]
    return all(v.static_shape is not None and v.dtype not in (dtypes.UNKNOWN, dtypes.STRING) for v in results)


def _nodes_before(end: Value) -> list[Node] | None:
    found: set[Node] = set()
    waiting = [end]
    while waiting:
        value = waiting.pop()
        node = value.producer
        if value.const is not None or not value.name or node in found:
            continue
        if node is None or node.graph is not end.graph or len(found) == _MAX_NODES or not _is_link(node):
            return None
        if len(node.inputs) > _MAX_NODES:
            return None
        found.add(node)
        waiting += node.inputs
    return sorted(found, key=lambda node: node.order)
