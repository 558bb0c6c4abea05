"""The outputs of an If, and the work that its branches have in common."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from onnxfold.ir import Graph, Node, Value
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.control_flow.bodies import behind_identity, can_copy, copy_body, is_movable
from onnxfold.passes.control_flow.definitions import HOIST, PRUNE
from onnxfold.rewrite import Builder, Outcome

Pair = tuple[Value, Value]  # A value of each branch.


def branches_of(node: Node) -> tuple[Graph, Graph]:
    return node.attr("then_branch"), node.attr("else_branch")


def returned_pairs(node: Node) -> list[Pair]:
    first, second = branches_of(node)
    return list(zip(first.outputs, second.outputs, strict=True))


def with_outputs(
    node: Node, pairs: Sequence[Pair], build: Builder, condition: Value | None = None
) -> dict[Pair, Value]:
    """Stage a copy of an If that returns these values. Another `condition` is the old one's negation."""
    if not pairs:
        return {}
    bodies = [
        copy_body(body, {}, [pair[side] for pair in pairs], build)
        for side, body in enumerate(branches_of(node))
    ]
    first, second = bodies[::-1] if condition else bodies
    outputs = build.like_all(
        node, condition or node.inputs[0], outputs=len(pairs), then_branch=first, else_branch=second
    )
    return dict(zip(pairs, outputs, strict=True))


@PRUNE.rule("If", keeps_bits=True)
def prune_branch_outputs(node: Node, build: Builder) -> Outcome:
    """An If stops returning what nobody reads, what it returns twice, and what both branches pass on."""
    branches = branches_of(node)
    kept: dict[Pair, Pair] = {}
    sources: dict[Value, Pair] = {}
    for output, pair in zip(node.outputs, returned_pairs(node), strict=True):
        if output.uses:
            sources[output] = plain = behind_identity(pair[0]), behind_identity(pair[1])
            if plain[0] is not plain[1] or plain[0].graph in branches:
                kept.setdefault(plain, pair)
    if len(kept) == len(node.outputs) or not can_copy(node):
        return None
    new = with_outputs(node, list(kept.values()), build)
    return {output: new[kept[plain]] if plain in kept else plain[0] for output, plain in sources.items()}


@PRUNE.rule("If", keeps_bits=True)
def swap_negated_branches(node: Node, build: Builder) -> Outcome:
    """An If on a Not swaps its branches instead."""
    negation = node.inputs[0].sole_producer("Not")
    if negation is None or not can_copy(node):
        return None
    pairs = returned_pairs(node)
    new = with_outputs(node, list(dict.fromkeys(pairs)), build, negation.inputs[0])
    return {output: new[pair] for output, pair in zip(node.outputs, pairs, strict=True)}


def _signature(node: Node, moved: Mapping[Value, Value]) -> Hashable | None:
    """Return what identifies a node's result, if it needs nothing from its own branch."""
    inputs = tuple(moved.get(value, value) if value.name else None for value in node.inputs)
    if any(value is not None and value.graph is node.graph for value in inputs):
        return None
    return node.operator, inputs, tuple(bool(value.name) for value in node.outputs), node.attribute_key()


@HOIST.rule("If", exact=True)
def hoist_common_start(node: Node, build: Builder) -> Outcome:
    """What both branches compute from outer values alone is computed before the If."""
    moved: dict[Value, Value] = {}
    unmatched: list[dict[Hashable, Node]] = [{}, {}]
    waiting = [(side, inner) for side, body in enumerate(branches_of(node)) for inner in body]
    for side, inner in waiting:  # The readers of what moves are appended.
        signature = _signature(inner, moved) if inner.outputs and inner.output not in moved else None
        if signature is None or not is_movable(inner, build) or is_quantized(inner):
            continue
        if any(value.is_output for value in inner.outputs):
            continue  # It would leave an Identity behind.
        twin = unmatched[1 - side].pop(signature, None)
        if twin is None:
            unmatched[side][signature] = inner
            continue
        outputs = build.like_all(inner, *[moved.get(v, v) if v.name else None for v in inner.inputs])
        for owner, member in ((side, inner), (1 - side, twin)):
            moved.update(zip(member.outputs, outputs, strict=True))
            readers = [reader for value in member.outputs for reader in value.users]
            waiting += [(owner, reader) for reader in readers if reader.graph is member.graph]
    return moved or None
