"""Count what a staged fusion saves, since parts of a pattern that others read have to stay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.fuse.formula import rounded
from onnxfold.rewrite import Builder

# Not float64: the attributes of fused operators are float32.
FUSED_TYPES = (dtypes.FLOAT, dtypes.FLOAT16)
_MAX_COUNTED = 200


def nodes_saved(replacements: Mapping[Value, Value]) -> int:
    """Return the nodes that die, less those that are added. A long dead chain is not followed to its end."""
    added: dict[Node, None] = {}
    kept: set[Value] = set()
    pending = list(replacements.values())
    for value in pending:
        node = value.producer
        if node is None or node.attached:
            kept.add(value)
        elif node not in added:
            added[node] = None
            pending.extend(node.inputs)
    lost = Counter({old: len(old.uses) for old in replacements})
    dead: set[Node] = set()
    pending = list(replacements)
    while pending and len(dead) < _MAX_COUNTED:
        node = pending.pop().producer
        if node and node not in dead and all(v not in kept and lost[v] >= len(v.uses) for v in node.outputs):
            dead.add(node)
            lost.update(node.inputs)
            pending.extend(node.inputs)
    return len(dead) - len({_identity(node) for node in added})


def _identity(node: Node) -> Hashable:
    """Later rules merge equal nodes, and make one Split of the Slices of a value."""
    if node.op not in ("Slice", "Reshape"):
        return node
    x = node.inputs[0]
    source = _identity(x.producer) if x.producer and not x.producer.attached else x
    return (node.op, source, node.inputs[1] if node.op == "Reshape" else None)


def smallest(candidates: Iterable[Mapping[Value, Value]]) -> Mapping[Value, Value] | None:
    """Return the first of the replacements that save most, unless none saves a node."""
    best, most = None, 0
    for candidate in candidates:
        if (saved := nodes_saved(candidate)) > most:
            best, most = candidate, saved
    return best


def if_smaller(old: Value, new: Value) -> Mapping[Value, Value] | None:
    return smallest([{old: new}])


def times(build: Builder, x: Value, factor: float) -> Value:
    """Multiply by what is left of a pattern's constants, unless its type holds that as 1."""
    return x if rounded(factor, x) == 1 else build.op("Mul", x, build.const(factor, x.dtype))
