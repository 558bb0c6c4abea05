"""Carry the hazards of readers back to the values that lead to them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxfold.ir import Graph, Node, Value, dtypes
from onnxfold.ops.traits import BLIND, CONTROL_FLOW
from onnxfold.rewrite.rounding.exactness import Exactness, Kind
from onnxfold.rewrite.rounding.hazards import HARMLESS, Hazard, hazard_of
from onnxfold.rewrite.rounding.learned import are_learned
from onnxfold.rewrite.rounding.margins import Margin, Margins
from onnxfold.rewrite.rounding.overflow import merges_infinite_sums


class Sensitivity:
    """The worst hazard that a change in each value can reach.

    Rewrites only ever raise it, twice at most for each value, so the work is linear. What they make harmless
    is seen when it is built anew.
    """

    def __init__(self, graph: Graph) -> None:
        self._exactness = Exactness()
        self._margins = Margins()
        self._hazards: dict[Value, Hazard] = {}
        self._passed: dict[Node, Hazard] = {}  # What each node's results demand of all its inputs.
        self._edges: list[tuple[Node, int]] = []
        self._raised: deque[Value] = deque()
        # Nothing is demanded yet of any node, so a harmless one has nothing to pass on.
        self.add_nodes(n for each in graph.graphs() for n in [*each, each.sink] if n.op not in HARMLESS)

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        self._edges += [(node, i) for node in nodes for i, v in enumerate(node.inputs) if v.const is None]

    def add_readers(self, edges: Iterable[tuple[Node, int]]) -> None:
        """Note new edges, each a reader and the position of its input."""
        self._edges.extend(edges)

    def allows(self, replacements: Mapping[Value, Value], staged: Sequence[Node]) -> bool:
        """Tell whether these values may give way to ones that are rounded differently."""
        if merges_infinite_sums(replacements, staged):
            return False
        # An item leaves its queue only when done, so that a malformed node cannot make a value look safe.
        while self._edges:
            self._read(*self._edges[-1])
            self._edges.pop()
        while self._raised:
            self._pass_back(self._raised[0])
            self._raised.popleft()
        return all(self._allows(old, new, staged) for old, new in replacements.items())

    def _read(self, node: Node, index: int) -> None:
        if not _can_round(node.inputs[index]):
            return
        if node.op:
            own = hazard_of(node, index, self._margins)
        else:
            owner = node.graph.owner
            own = Hazard.NONE if owner is None or owner.op in CONTROL_FLOW else Hazard.EVERYWHERE
        if hazard := max(own, self._passed.get(node, own)):
            self._raise(node.inputs[index], hazard)

    def _allows(self, old: Value, new: Value, staged: Sequence[Node]) -> bool:
        if not _can_round(old):
            return not _is_decided_by_floats(old)
        hazard = self._hazards.get(old, Hazard.NONE)
        if hazard is not Hazard.POINTS:
            return hazard is Hazard.NONE
        kind = self._exactness.of(old)
        if kind is not Kind.INEXACT_OR_ZERO:
            return kind is Kind.INEXACT
        # A zero stays one, unless the shift that made it is rounded anew or has moved past a layer.
        return self._exactness.of(new) is kind and not any(map(self._may_make_zero, staged))

    def _may_make_zero(self, node: Node) -> bool:
        if node.op not in ("Add", "Sub", "BatchNormalization") or all(v.const is None for v in node.inputs):
            return False
        is_exact = any(v.const is None and self._exactness.of(v) is Kind.EXACT for v in node.inputs)
        return is_exact and self._margins.of(node.output) is not Margin.POSITIVE

    def _raise(self, value: Value, hazard: Hazard) -> None:
        if hazard > self._hazards.get(value, Hazard.NONE) and _can_round(value):
            self._hazards[value] = hazard
            self._raised.append(value)

    def _pass_back(self, value: Value) -> None:
        hazard, node = self._hazards[value], value.producer
        if node is None:
            # A body's input is an input of its owner, or what the trip before returned.
            if (owner := value.graph.owner) is not None:
                self._demand([owner, value.graph.sink], hazard)
            return
        if node.op in BLIND:
            return
        if self._exactness.is_learned(node):
            hazard = Hazard.POINTS
        if hazard is Hazard.EVERYWHERE or self._exactness.of(value) is not Kind.INEXACT:
            self._demand([node, *[body.sink for body in node.subgraphs]], hazard)

    def _demand(self, nodes: list[Node], hazard: Hazard) -> None:
        for node in nodes:
            if hazard > self._passed.get(node, Hazard.NONE):
                self._passed[node] = hazard
                for value in node.inputs:
                    self._raise(value, hazard)


def _can_round(value: Value) -> bool:
    if value.const is not None or not value.name:
        return False
    return value.dtype in dtypes.FLOATS or not value.dtype or value.container is not None


def _is_decided_by_floats(value: Value) -> bool:
    """Tell whether a rewrite that replaces this integer, boolean or string has a step inside it."""
    node = value.producer
    if node is None or node.op in BLIND or not any(map(_can_round, node.inputs)):
        return False
    is_classifier = node.op == "ai.onnx.ml::LinearClassifier"
    return not (is_classifier and are_learned(np.array(node.attr("coefficients"), np.float32)))
