"""Turn the constraints that operators put on dims into facts about the whole model."""

from __future__ import annotations

from collections.abc import Iterable

from onnxfold.infer.equations import Quotients, solve, solve_for_function
from onnxfold.infer.registry import Constraints
from onnxfold.ir import Dim, Graph, Node, Value
from onnxfold.ir.dim import MAX_WEIGHT, Atom, Poly, operands_of, weight
from onnxfold.ir.dim_bounds import lower_bound
from onnxfold.ir.dim_math import substitute

_VISITS_PER_NODE = 40


class Solver:
    """Applies the constraints of nodes that run whenever the model does.

    Facts spread along edges, so the values that mention a symbol are found by walking from the node.
    One that the walk misses keeps the old symbol, which is still true.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._idle = _idle_nodes(graph)
        self._visits_left = 10_000 + _VISITS_PER_NODE * graph.node_count
        self._quotients = Quotients()
        self.revised: dict[Value, None] = {}

    def is_idle(self, node: Node) -> bool:
        return node in self._idle

    def apply(self, node: Node, constraints: Constraints) -> bool:
        """Tell whether any fact changed, in which case the constraints are out of date."""
        if not node.attached or node.graph is not self._graph or node in self._idle or self._visits_left < 0:
            return False
        for dividend, divisor in constraints.divisible:
            self._quotients.add(dividend, divisor)
        for size in constraints.presumed:
            _presume(size)
        positive = [
            *constraints.positive,
            *[size for pair in constraints.compatible for size in _never_zero(*pair)],
        ]
        raised = [atom for size in positive for atom in _raise_bounds(size)]
        if raised:
            self._rewrite(node, frozenset().union(*[atom.symbols for atom in raised]), {})
            return True
        equal = [pair for pair in constraints.compatible if not self._quotients.may_be_one(pair[0])]
        for first, second in (*constraints.equal, *equal):
            zero = first - second
            cleared = self._quotients.cleared(zero)
            solved = solve(zero) or solve(cleared) or solve_for_function(cleared) or solve_for_function(zero)
            if solved is not None:
                atom, value = solved
                if atom.kind:
                    atom.settle(value)
                if atom.low >= 1 and isinstance(value, Poly):
                    _raise_bounds(value)
                self._rewrite(node, atom.symbols, {atom: value})
                return True
        return False

    def _rewrite(self, start: Node, symbols: frozenset[Atom], values: dict[Atom, Dim]) -> None:
        done: dict[Dim, Dim] = {}

        def rewritten(dim: Dim) -> Dim:
            if not isinstance(dim, Poly) or dim.symbols.isdisjoint(symbols):
                return dim
            if dim not in done:
                new = substitute(dim, values)
                done[dim] = new if weight(new) <= MAX_WEIGHT else dim
            return done[dim]

        nodes, seen = [start], {start}
        visited: set[Value] = set()
        while nodes:
            node = nodes.pop()
            self._visits_left -= len(node.inputs) + len(node.outputs)
            for value in (*node.inputs, *node.outputs):
                dims = (*(value.shape or ()), *(value.symbolic or ()))
                if value in visited or not _mention(dims, symbols):
                    continue
                visited.add(value)
                value.shape = value.shape and tuple(map(rewritten, value.shape))
                value.symbolic = value.symbolic and tuple(map(rewritten, value.symbolic))
                self.revised[value] = None
                for neighbour in (value.producer, *[reader for reader, _ in value.uses]):
                    if neighbour is not None and neighbour not in seen:
                        seen.add(neighbour)
                        nodes.append(neighbour)


def _mention(dims: Iterable[Dim], symbols: frozenset[Atom]) -> bool:
    return any(isinstance(dim, Poly) and not dim.symbols.isdisjoint(symbols) for dim in dims)


def _raise_bounds(size: Poly) -> list[Atom]:
    """Record that a size is not 0, and return the atoms that this tells something about."""
    if len(size.terms) > 1 or lower_bound(size) > 0:
        return []
    raised = []
    for atom in next(iter(size.terms)):
        if atom.low == 0:
            atom.tighten(1, atom.high)
            raised.append(atom)
            if atom.kind in ("broadcast", "min") and all(lower_bound(dim) >= 0 for dim in atom.operands):
                raised += [a for dim in atom.operands if isinstance(dim, Poly) for a in _raise_bounds(dim)]
    return raised


def _presume(size: Dim) -> None:
    if isinstance(size, Poly) and len(size.terms) == 1:
        for atom in next(iter(size.terms)):
            atom.presumed = True


def _never_zero(size: Dim, result: Dim) -> list[Poly]:
    """Return the sizes that cannot be 0, given that `size` broadcasts to `result`."""
    if not isinstance(size, Poly):
        return []
    if lower_bound(result) >= 1:
        return [size]
    # Where a Reshape's size is 0 and it copies a larger one, the two no longer broadcast.
    asked, copied = operands_of(size, "nonzero_or") or (0, 0)
    return [asked] if isinstance(asked, Poly) and asked == result and lower_bound(copied) > 1 else []


def _idle_nodes(graph: Graph) -> set[Node]:
    """Return the nodes that no output needs, which a runtime need not run."""
    idle: set[Node] = set()
    node = graph.sink.prev
    while node is not graph.sink:
        if not _is_needed(node, idle):
            idle.add(node)
        node = node.prev
    return idle


def _is_needed(node: Node, idle: set[Node]) -> bool:
    for value in node.outputs:
        for reader, _ in value.uses:
            if not idle or reader.within(node.graph) not in idle:
                return True
    return False
