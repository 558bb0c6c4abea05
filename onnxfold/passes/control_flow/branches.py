"""The outputs of an If, and the work that its branches have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from onnxfold.ir import Graph, Node, Value
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.control_flow.bodies import behind_identity, can_copy, copy_body, is_movable
from onnxfold.passes.control_flow.definitions import HOIST, PRUNE
from onnxfold.passes.layout.neighbours import holds_sizes, is_fused_at_load, same_work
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
        match = unmatched[1 - side].pop(signature, None)
        if match is None:
            unmatched[side][signature] = inner
            continue
        outputs = build.like_all(inner, *[moved.get(v, v) if v.name else None for v in inner.inputs])
        for owner, member in ((side, inner), (1 - side, match)):
            moved.update(zip(member.outputs, outputs, strict=True))
            readers = [reader for value in member.outputs for reader in value.users]
            waiting += [(owner, reader) for reader in readers if reader.graph is member.graph]
    return moved or None


class _Ending:
    """The nodes that the branches end with alike, found from the outputs backwards."""

    def __init__(self, node: Node, build: Builder) -> None:
        self._build = build
        self.needed = dict.fromkeys(returned_pairs(node))  # What the If must return.
        self.matches: list[tuple[Node, Node]] = []
        self._partners: dict[Value, set[Value]] = defaultdict(set)
        for pair in self.needed:
            self._pair(*pair)
        first, second = branches_of(node)
        self._gone = {first.sink, second.sink}
        returned, best = set(self.needed), (0, dict(self.needed))
        for inner in reversed(list(first)):
            partners = [other for value in inner.outputs for other in self._partners.get(value, ())]
            match = partners[0].producer if partners else None
            if match is not None and match.graph is second:
                self._take(inner, match)
            # MNN loses a branch's output that the branch also reads.
            if len(self.matches) > best[0] and all(p in returned or self._is_last(p) for p in self.needed):
                best = len(self.matches), dict(self.needed)
        self.matches, self.needed = self.matches[: best[0]], best[1]

    def _is_last(self, pair: Pair) -> bool:
        return all(reader in self._gone for value in pair for reader, _ in value.uses)

    def _pair(self, first: Value, second: Value) -> None:
        self._partners[first].add(second)
        self._partners[second].add(first)

    def _suits(self, first: Value, second: Value) -> bool:
        """Tell whether one output of the If can stand for both values."""
        return self._partners[first] <= {second} and self._partners[second] <= {first}

    def _take(self, inner: Node, match: Node) -> None:
        if any(
            reader not in self._gone for value in inner.outputs + match.outputs for reader, _ in value.uses
        ):
            return
        operands = self._differing_operands(inner, match)
        if operands is None or (
            is_fused_at_load(inner, self._build) and not self._layers_follow(inner, operands)
        ):
            return
        results = list(zip(inner.outputs, match.outputs, strict=True))
        if len({value for pair in operands for value in pair}) < 2 * len(operands):
            return
        if not all(self._suits(*pair) for pair in results + operands):
            return
        for pair in operands:
            self._pair(*pair)
            self.needed[pair] = None
        for pair in results:
            self.needed.pop(pair, None)
        self._gone.update((inner, match))
        self.matches.append((inner, match))

    def _layers_follow(self, activation: Node, operands: list[Pair]) -> bool:
        """Tell whether the layer that an activation is fused with will leave the branches too."""
        layers = [(a.producer, b.producer) for a, b in operands if a.producer and b.producer]
        return all(
            len(first.output.uses) == 1
            and first.op != "Add"
            and self._differing_operands(first, second) is not None
            for first, second in layers
        )

    def _differing_operands(self, first: Node, second: Node) -> list[Pair] | None:
        """Return the operands that the If would have to return for these two nodes to become one."""
        if not same_work(first, second) or [bool(v.name) for v in first.outputs] != [
            bool(v.name) for v in second.outputs
        ]:
            return None
        if not all(is_movable(node, self._build) and not is_quantized(node) for node in (first, second)):
            return None
        given = zip(first.inputs, second.inputs, strict=True)
        pairs = list(dict.fromkeys((a, b) for a, b in given if a is not b and (a.name or b.name)))
        must_agree = self._build.opset < 11 or self._build.target.avoids("branch-shapes")
        for a, b in pairs:
            if not a.dtype or a.rank is None or (a.dtype, a.rank) != (b.dtype, b.rank):
                return None
            if must_agree and a.shape != b.shape:
                return None
            # Where the branches return weights, tract is wrong, and MNN and OpenCV refuse.
            if a.graph is not first.graph or b.graph is not second.graph or holds_sizes(a) or holds_sizes(b):
                return None
        return pairs


@HOIST.rule("If", exact=True)
def sink_common_end(node: Node, build: Builder) -> Outcome:
    """What both branches do last to their results is done once, after the If."""
    ending = _Ending(node, build)
    if not ending.matches or not can_copy(node):
        return None
    new = with_outputs(node, list(ending.needed), build)
    for inner, match in reversed(ending.matches):
        inputs = [
            new.get((a, b), a) if a.name else None for a, b in zip(inner.inputs, match.inputs, strict=True)
        ]
        results = zip(inner.outputs, match.outputs, strict=True)
        new.update(zip(results, build.like_all(inner, *inputs), strict=True))
    return {output: new[pair] for output, pair in zip(node.outputs, returned_pairs(node), strict=True)}
