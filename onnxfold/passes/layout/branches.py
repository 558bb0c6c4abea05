"""The outputs of an If, and the work that its branches have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from onnxfold.ir import Graph, Node, Value
from onnxfold.passes.layout.bodies import behind_identity, can_copy, copy_body, is_movable
from onnxfold.passes.layout.neighbours import holds_sizes, is_fused_at_load, is_quantized, same_work
from onnxfold.passes.layout.passes import HOIST, PRUNE
from onnxfold.rewrite import Builder, Outcome

Pair = tuple[Value, Value]  # A value of each branch.


def _branches(node: Node) -> tuple[Graph, Graph]:
    return node.attr("then_branch"), node.attr("else_branch")


def _returned(node: Node) -> list[Pair]:
    first, second = _branches(node)
    return list(zip(first.outputs, second.outputs, strict=True))


def _with_outputs(
    node: Node, pairs: Sequence[Pair], build: Builder, condition: Value | None = None
) -> dict[Pair, Value]:
    """Stage a copy of an If that returns these values. Another `condition` is the old one's negation."""
    if not pairs:
        return {}
    bodies = [
        copy_body(body, {}, [pair[side] for pair in pairs], build)
        for side, body in enumerate(_branches(node))
    ]
    first, second = bodies[::-1] if condition else bodies
    outputs = build.like_all(
        node, condition or node.inputs[0], outputs=len(pairs), then_branch=first, else_branch=second
    )
    return dict(zip(pairs, outputs, strict=True))


@PRUNE.rule("If", keeps_bits=True)
def prune_branch_outputs(node: Node, build: Builder) -> Outcome:
    """An If stops returning what nobody reads, what it returns twice, and what both branches pass on."""
    branches = _branches(node)
    kept: dict[Pair, Pair] = {}
    sources: dict[Value, Pair] = {}
    for output, pair in zip(node.outputs, _returned(node), strict=True):
        if output.uses:
            sources[output] = plain = behind_identity(pair[0]), behind_identity(pair[1])
            if plain[0] is not plain[1] or plain[0].graph in branches:
                kept.setdefault(plain, pair)
    if len(kept) == len(node.outputs) or not can_copy(node):
        return None
    new = _with_outputs(node, list(kept.values()), build)
    return {output: new[kept[plain]] if plain in kept else plain[0] for output, plain in sources.items()}


@PRUNE.rule("If", keeps_bits=True)
def swap_negated_branches(node: Node, build: Builder) -> Outcome:
    """An If on a Not swaps its branches instead."""
    negation = node.inputs[0].sole_producer("Not")
    if negation is None or not can_copy(node):
        return None
    pairs = _returned(node)
    new = _with_outputs(node, list(dict.fromkeys(pairs)), build, negation.inputs[0])
    return {output: new[pair] for output, pair in zip(node.outputs, pairs, strict=True)}


def _signature(node: Node, moved: Mapping[Value, Value]) -> Hashable | None:
    """Return what identifies a node's result, if it needs nothing from its own branch."""
    inputs = tuple(moved.get(value, value) if value.name else None for value in node.inputs)
    if any(value is not None and value.graph is node.graph for value in inputs):
        return None
    return node.operator, inputs, tuple(bool(value.name) for value in node.outputs), node.attribute_key()


@HOIST.rule("If")
def hoist_common_start(node: Node, build: Builder) -> Outcome:
    """What both branches compute from outer values alone is computed before the If."""
    moved: dict[Value, Value] = {}
    unmatched: list[dict[Hashable, Node]] = [{}, {}]
    waiting = [(side, inner) for side, body in enumerate(_branches(node)) for inner in body]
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


@HOIST.rule("If")
def sink_common_end(node: Node, build: Builder) -> Outcome:
    """What both branches do last to their results is done once, after the If."""
    returned = _returned(node)
    needed = dict.fromkeys(returned)
    partners: dict[Value, set[Value]] = defaultdict(set)
    for first, second in returned:
        partners[first].add(second)
        partners[second].add(first)
    then_branch, else_branch = _branches(node)
    sunk: list[tuple[Node, Node]] = []
    gone = {then_branch.sink, else_branch.sink}
    for inner in reversed(list(then_branch)):
        if len(inner.outputs) != 1 or len(partners.get(inner.output, ())) != 1:
            continue
        (other,) = partners[inner.output]
        twin = other.producer
        if twin is None or twin.graph is not else_branch or len(partners[other]) > 1:
            continue
        if any(reader not in gone for value in (inner.output, other) for reader, _ in value.uses):
            continue
        operands = _differing_operands(inner, twin, build)
        if operands is None or any(partners[a] - {b} or partners[b] - {a} for a, b in operands):
            continue
        if len({a for a, _ in operands}) < len(operands) or len({b for _, b in operands}) < len(operands):
            continue
        for first, second in operands:
            partners[first].add(second)
            partners[second].add(first)
            needed[first, second] = None
        del needed[inner.output, other]
        gone.update((inner, twin))
        sunk.append((inner, twin))
    if not sunk or not can_copy(node):
        return None
    new = _with_outputs(node, list(needed), build)
    for inner, twin in reversed(sunk):
        inputs = [
            new.get((a, b), a) if a.name else None for a, b in zip(inner.inputs, twin.inputs, strict=True)
        ]
        new[inner.output, twin.output] = build.like(inner, *inputs)
    return {output: new[pair] for output, pair in zip(node.outputs, returned, strict=True)}


def _differing_operands(first: Node, second: Node, build: Builder) -> list[Pair] | None:
    """Return the operands that the If would have to return for these two nodes to become one."""
    if not same_work(first, second):
        return None
    for node in (first, second):
        if not is_movable(node, build) or is_quantized(node) or is_fused_at_load(node):
            return None
    pairs = [
        (a, b) for a, b in zip(first.inputs, second.inputs, strict=True) if a is not b and (a.name or b.name)
    ]
    for a, b in pairs:
        if a.graph is not first.graph or b.graph is not second.graph or not (a.producer and b.producer):
            return None  # Weights must stay constants.
        if (
            not a.dtype
            or a.rank is None
            or (a.dtype, a.rank) != (b.dtype, b.rank)
            or holds_sizes(a)
            or holds_sizes(b)
        ):
            return None
    return list(dict.fromkeys(pairs))
