"""Where merging sums would change what becomes of an overflow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from onnxfold.ir import Node, Value
from onnxfold.ops.traits import ELEMENTWISE, EXPONENTIAL, LINEAR_LAYERS, MOVING, SQUASHING, SUMS

_PASSING_INFINITY = (ELEMENTWISE | MOVING | SUMS) - SQUASHING
_MAX_VISITS = 32


def merges_infinite_sums(replacements: Mapping[Value, Value], staged: Sequence[Node]) -> bool:
    """Tell whether a new layer reads what may overflow, and the patch has fewer sums than it replaces.

    At an infinite `x`, `2 * x - x` is NaN, and `(2 - 1) * x` is not.
    """
    if not any(node.op in LINEAR_LAYERS and _follows_exponential(node.inputs[:2]) for node in staged):
        return False
    kept = {*replacements.values(), *[value for node in staged for value in node.inputs]}
    return sum(map(_sums_in, staged)) < sum(map(_sums_in, _nodes_between(kept, replacements)))


def _follows_exponential(values: Sequence[Value]) -> bool:
    """Tell whether finite inputs may overflow here."""
    waiting = list(values)
    for current in islice(waiting, _MAX_VISITS):
        if (node := current.producer) is not None:
            if node.op in EXPONENTIAL:
                return True
            waiting += node.inputs if node.op in _PASSING_INFINITY else ()
    return False


def _nodes_between(starts: set[Value], ends: Iterable[Value]) -> set[Node]:
    nodes: set[Node] = set()
    waiting = list(ends)
    for value in waiting:
        node = value.producer
        if node is not None and value not in starts and node not in nodes and len(nodes) < _MAX_VISITS:
            nodes.add(node)
            waiting += node.inputs
    return nodes


def _sums_in(node: Node) -> int:
    """Count the places at which computed terms meet. A constant term makes no NaN."""
    if node.op in LINEAR_LAYERS:
        return 1 + sum(bool(bias.name) and bias.const is None for bias in node.inputs[2:])
    if node.op in ("Add", "Sub", "Sum"):
        return max(sum(term.const is None for term in node.inputs) - 1, 0)
    return 0
