"""Find which node of one model is which of another, though names may have changed. The work is linear."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from onnxfold.ir import Graph, Node, Value
from onnxfold.ir.tensor import HEAD_BYTES

_Key = Callable[[Node], Hashable | None]


def is_weight(value: Value) -> bool:
    """An initializer, or the result of a Constant: the two are spellings of one thing."""
    return value.stored is not None or value.const is not None


def computing(graph: Graph) -> list[Node]:
    return [node for node in graph if not (node.op == "Constant" and is_weight(node.output))]


def bodies_of(node: Node) -> dict[str, tuple[Graph, ...]]:
    groups = {n: v if isinstance(v, tuple) else (v,) for n, v in node.attributes.items() if node.subgraphs}
    return {name: group for name, group in groups.items() if group and isinstance(group[0], Graph)}


def settings_of(node: Node) -> dict[str, Any]:
    """Return a key for each attribute that is no body, and not at its default."""
    bodies = bodies_of(node)
    return {name: key for name, key in node.attribute_key() if name not in bodies}


class Correspondence:
    """`nodes` and `values` lead from the first graph to the second. Only nodes of one operator pair up."""

    def __init__(self, first: Graph, second: Graph) -> None:
        self.nodes: dict[Node, Node] = {}
        self.values: dict[Value, Value] = {}
        self.graphs: list[tuple[Graph, Graph]] = [(first, second)]
        self._taken: set[Node | Value] = set()
        fed = [[value for value in graph.inputs if not is_weight(value)] for graph in (first, second)]
        self._pair_by_name(*fed)
        rest = [v for v in fed[0] if v not in self.values], [v for v in fed[1] if v not in self._taken]
        if len(rest[0]) == len(rest[1]):
            self._pair_values(*rest)
        for graphs in self.graphs:  # It grows by the bodies of each pair.
            self._pair_graphs(*graphs)

    def _pair_graphs(self, first: Graph, second: Graph) -> None:
        """The surest evidence comes first. Names alone come last, as exporters number them in order."""
        ours, theirs = computing(first), computing(second)
        self._pair_unique(ours, theirs, _large_weights)
        self._pair_unique(ours, theirs, lambda node: node.name and (node.name, _output_names(node)))
        self._forward(ours, theirs)
        self._backward(first, second)
        self._pair_unique(ours, theirs, _output_names)
        self._pair_unique(ours, theirs, lambda node: node.name)
        self._pair_unique(ours, theirs, lambda node: tuple(v.name for v in node.inputs if is_weight(v)))
        self._pair_by_name(*([v for node in nodes for v in node.outputs] for nodes in (ours, theirs)))
        self._forward(ours, theirs)
        self._backward(first, second)
        for node in ours:
            others = bodies_of(self.nodes[node]) if node in self.nodes else {}
            for name, bodies in bodies_of(node).items():
                for body, other in zip(bodies, others.get(name, ()), strict=False):
                    self._pair_values(body.inputs, other.inputs)
                    self.graphs.append((body, other))

    def _pair(self, node: Node, other: Node) -> None:
        self.nodes[node] = other
        self._taken.add(other)
        self._pair_values(node.outputs, other.outputs)

    def _pair_values(self, values: Iterable[Value], others: Iterable[Value]) -> None:
        for value, other in zip(values, others, strict=False):
            if value.name and other.name and value not in self.values and other not in self._taken:
                self.values[value] = other
                self._taken.add(other)

    def _pair_by_name(self, values: Iterable[Value], others: Iterable[Value]) -> None:
        by_name = {other.name: other for other in others}
        for value in values:
            if value.name in by_name:
                self._pair_values([value], [by_name[value.name]])

    def _pair_unique(self, ours: list[Node], theirs: list[Node], key: _Key) -> None:
        mine = _grouped((node for node in ours if node not in self.nodes), key)
        others = _grouped((node for node in theirs if node not in self._taken), key)
        for label, nodes in mine.items():
            if len(nodes) == len(others.get(label, ())) == 1:
                self._pair(nodes[0], others[label][0])

    def _forward(self, ours: list[Node], theirs: list[Node]) -> None:
        """Pair nodes that read the same values: with equal attributes and weights, or else without."""

        def exact(node: Node, inputs: Iterable[Value | None]) -> Hashable:
            weights = tuple(_glimpse(value) for value in node.inputs if is_weight(value))
            return tuple(inputs), tuple(settings_of(node).items()), weights

        def read(node: Node) -> list[Value]:
            return [value for value in node.inputs if value.name and not is_weight(value)]

        free = [node for node in theirs if node not in self._taken]
        exactly = _grouped(free, lambda node: exact(node, read(node)))
        loosely = _grouped(free, lambda node: tuple(read(node)))
        for node in ours:
            if node not in self.nodes:
                inputs = tuple(map(self.values.get, read(node)))
                for candidates in (exactly[node.op, exact(node, inputs)], loosely[node.op, inputs]):
                    while candidates and candidates[0] in self._taken:
                        candidates.popleft()
                    if candidates and node not in self.nodes:
                        self._pair(node, candidates[0])

    def _backward(self, first: Graph, second: Graph) -> None:
        """Pair the nodes that compute the same operand of a pair."""
        pending = [*aligned_outputs(first, second)]
        for node in first:
            if node in self.nodes:
                pending += zip(node.inputs, self.nodes[node].inputs, strict=False)
        for value, other in pending:
            mine, theirs = value.producer, other.producer
            if mine is None or theirs is None or mine in self.nodes or theirs in self._taken:
                continue
            if (
                mine.op == theirs.op
                and (mine.graph, theirs.graph) == (first, second)
                and not is_weight(value)
            ):
                self._pair(mine, theirs)
                pending += zip(mine.inputs, theirs.inputs, strict=False)


def aligned_outputs(first: Graph, second: Graph) -> list[tuple[Value, Value]]:
    """A model's outputs go by name, unless none is shared. Those of a body go by position."""
    by_name = {value.name: value for value in second.outputs}
    shared = [(value, by_name[value.name]) for value in first.outputs if value.name in by_name]
    return (
        shared if shared and first.owner is None else list(zip(first.outputs, second.outputs, strict=False))
    )


def _grouped(nodes: Iterable[Node], key: _Key) -> defaultdict[Hashable, deque[Node]]:
    groups: defaultdict[Hashable, deque[Node]] = defaultdict(deque)
    for node in nodes:
        if label := key(node):
            groups[node.op, label].append(node)
    return groups


def _output_names(node: Node) -> Hashable:
    return tuple(value.name for value in node.outputs)


def _large_weights(node: Node) -> Hashable:
    return tuple(_glimpse(v) for v in node.inputs if v.const is not None and v.const.nbytes >= HEAD_BYTES)


def _glimpse(value: Value) -> Hashable:
    return value.const and (value.const.dtype, value.const.shape, value.const.head())
