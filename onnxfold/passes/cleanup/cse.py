"""Merge equal constants, and nodes that compute the same thing: common subexpression elimination (CSE)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from onnxfold.ir import Node, Tensor, Value
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.accessors import is_pure
from onnxfold.ops.traits import COMMUTATIVE
from onnxfold.rewrite import ANY_OPERATOR, Builder, Context, Outcome, Phase, define_pass

CONSTANTS = define_pass(
    "merge-constants", Phase.SIMPLIFY, "Store equal initializers and Constant nodes once."
)
CSE = define_pass(
    "merge-twins", Phase.SIMPLIFY, "Compute once what several nodes compute from the same inputs."
)


@CONSTANTS.step
def merge_equal_constants(context: Context) -> bool:
    """Readers of constants with equal type, shape and bytes all read the first."""
    small: list[Value] = []
    large: list[Value] = []
    for value in context.model.graph.initializers:
        if value.const is not None:
            (small if value.const.nbytes <= SMALL_BYTES else large).append(value)
    firsts = {value: context.constants.canonical(value) for value in small}
    # Each test costs more than the one before, and sees only what that one could not tell apart.
    groups: Iterable[list[Value]] = [large]
    for key in (lambda t: (t.dtype, t.shape), lambda t: t.head(), lambda t: t.digest):
        groups = [alike for group in groups for alike in _collisions(group, key)]
    firsts.update((value, group[0]) for group in groups for value in group)
    merged = False
    for value, first in firsts.items():
        if value is not first:
            for reader, index in list(value.uses):
                if reader.op:  # An output needs a constant of its own anyway.
                    reader.set_input(index, first)
                    merged = True
    return merged


def _collisions(values: list[Value], key: Callable[[Tensor], Hashable]) -> Iterator[list[Value]]:
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    for value in values:
        assert value.const is not None
        groups[key(value.const)].append(value)
    return (group for group in groups.values() if len(group) > 1)


class _Seen(dict[tuple[Any, ...], Node]):
    """The first node seen in each graph with each signature. An entry may have changed since."""


class _LoneReaders(dict[int, Node]):
    """Nodes that alone read a value. They have no duplicate, and wait to be seen until it gains a reader.

    The key is the value's `id`, so that a folded weight is not kept in memory.
    """


def _may_merge(node: Node) -> bool:
    # Runtimes read each Q/DQ pair as the precision of the one branch that it lies on.
    if node.op in ("QuantizeLinear", "DequantizeLinear"):
        return False
    return bool(node.inputs) and not node.subgraphs and is_pure(node)


def _signature(node: Node) -> tuple[Any, ...]:
    operands: Hashable
    if node.op in COMMUTATIVE:
        operands = frozenset(node.inputs)
    else:
        operands = tuple([value if value.name else None for value in node.inputs])
    # The number of outputs can change their meaning, as it does for Split and BatchNormalization.
    outputs = len(node.outputs) == 1 or tuple([bool(value.name) for value in node.outputs])
    return node.operator, operands, outputs, node.frozen, node.attribute_key()


@CSE.rule(ANY_OPERATOR, keeps_bits=True)
def merge_twin_nodes(node: Node, build: Builder) -> Outcome:
    """A node gives way to an equal one that comes before it, unless it may be random or is a Q/DQ node."""
    lone = build.context.state(_LoneReaders)
    for value in node.inputs:
        if len(value.uses) == 1 and value.name:
            lone[id(value)] = node
            return None
    if not _may_merge(node):
        return None
    seen, signature = build.context.state(_Seen), _signature(node)
    for value in node.inputs:
        waiting = lone.pop(id(value), node)
        if waiting is not node and waiting.attached and value in waiting.inputs and _may_merge(waiting):
            seen[waiting.graph, _signature(waiting)] = waiting
    graph = node.graph
    while True:
        match = seen.get((graph, signature))
        if match is node and graph.owner is None:
            return None
        if match is not None and match is not node and match.attached and _signature(match) == signature:
            if node.can_read(match.output):
                return dict(zip(node.outputs, match.outputs, strict=True))
            if graph is node.graph:
                seen[graph, signature] = node
                return dict(zip(match.outputs, node.outputs, strict=True))
        if graph.parent is None:
            seen[node.graph, signature] = node
            return None
        graph = graph.parent
