"""Do once, before a Split, what is done to several neighbouring pieces.

The rotary embedding of queries and keys that come from one projection is the main case.
"""

from __future__ import annotations

from functools import partial
from itertools import groupby

import numpy as np

from onnxfold.ir import Node, Value
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.accessors import axis_of
from onnxfold.ops.axes import ALONG_AXES, acted_axes, data_inputs
from onnxfold.ops.traits import BROADCASTING, ELEMENTWISE, LAYER_NORMS, UNARY
from onnxfold.passes.common.matching import is_single
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.definitions import SPLITS
from onnxfold.passes.layout.neighbours import MOVABLE, holds_sizes, readers_among, same_work, siblings
from onnxfold.passes.layout.pieces import static_sizes
from onnxfold.rewrite import Builder, Outcome

_MAX_STEPS = 24
_PER_PIECE = ELEMENTWISE | ALONG_AXES


class _Lanes:
    """Equal work on several pieces, followed in lockstep. The first piece's values stand for all."""

    def __init__(self, pieces: list[Value], axis: int, length: int) -> None:
        self._length = length
        self._axis = axis
        self._rank = pieces[0].rank or 0
        self.across: dict[Value, list[Value]] = {pieces[0]: pieces}
        self.steps: list[list[Node]] = []
        self._nodes: set[Node] = set()
        self._values = set(pieces)

    def advance(self) -> bool:
        """Take in one more node of every lane, if there is one."""
        readers = {reader for value in self.across for reader in readers_among(value, _PER_PIECE)}
        for node in sorted(readers - self._nodes, key=lambda reader: reader.order):
            if self._keeps_pieces_apart(node) and (peers := self._peers(node)) is not None:
                self.steps.append(peers)
                self._nodes.update(peers)
                for outputs in zip(*[peer.outputs for peer in peers], strict=True):
                    self.across[outputs[0]] = list(outputs)
                    self._values.update(outputs)
                return True
        return False

    def exits(self) -> list[Value]:
        """Return the values that something else reads, each of which will need a Split."""
        return [
            first
            for first, values in self.across.items()
            if any(reader not in self._nodes for value in values for reader, _ in value.uses)
        ]

    def _keeps_pieces_apart(self, node: Node) -> bool:
        if any(value.rank != self._rank or value.dtype not in MOVABLE for value in node.outputs):
            return False
        shared = [value for value in node.inputs if value not in self.across]
        if any(value in self._values for value in shared):
            return False
        back = self._rank - self._axis
        if node.op in BROADCASTING:
            # Along the axis, a shared operand must be the same for every element.
            return all(v.shape is not None and (len(v.shape) < back or v.shape[-back] == 1) for v in shared)
        if shared != node.inputs[len(data_inputs(node)) :]:
            return False
        if node.op in LAYER_NORMS and any((value.rank or self._rank) >= back for value in shared):
            return False
        axes = acted_axes(node)
        return axes is not None and self._axis not in axes

    def _peers(self, node: Node) -> list[Node] | None:
        lanes = next(self.across[value] for value in node.inputs if value in self.across)
        peers = [node]
        for lane in range(1, len(lanes)):
            inputs = [self.across[value][lane] if value in self.across else value for value in node.inputs]
            for other in readers_among(lanes[lane], (node.op,)):
                if same_work(other, node) and all(
                    map(partial(_correspond, node, self._length), other.inputs, inputs)
                ):
                    peers.append(other)
                    break
            else:
                return None
        return None if any(peer in self._nodes or is_quantized(peer) for peer in peers) else peers


def _correspond(node: Node, length: int, first: Value, second: Value) -> bool:
    """Tell whether two lanes' operands are the same, or small weights that can be laid side by side."""
    if first is second or not (first.name or second.name):
        return True
    if node.op not in ("Add", "Mul") or first.const is None or second.const is None:
        return False
    # A scalar is better left to fold into a layer.
    return (
        first.shape == second.shape
        and first.const.size > 1
        and first.const.nbytes * length <= 2 * SMALL_BYTES
    )


def _side_by_side(weights: list[Value], sizes: list[int], back: int, build: Builder) -> Value:
    """Join each lane's constant along the axis that is `back` from the end."""
    arrays = [array for value in weights if (array := value.array) is not None]
    padded = [array.reshape((1,) * (back - array.ndim) + array.shape) for array in arrays]
    parts = [array.repeat(size, -back) for array, size in zip(padded, sizes, strict=True)]
    return build.const(np.concatenate(parts, -back), stem=weights[0].name)


@SPLITS.rule("Split", exact=True)
def work_before_split(node: Node, build: Builder) -> Outcome:
    """Neighbouring pieces that go through the same operators go through them together."""
    axis = axis_of(node)
    if axis is None or holds_sizes(node.inputs[0]) or (sizes := static_sizes(node.outputs, axis)) is None:
        return None
    if is_quantized(node):
        return None
    start = 0
    for ops, group in groupby(node.outputs, lambda v: sorted(r.op for r in readers_among(v, _PER_PIECE))):
        count = len(list(group))
        if ops and count > 1:
            shared = _share(node, axis, sizes, slice(start, start + count), build)
            if shared:
                return shared
        start += count
    return None


def _share(
    split: Node, axis: int, sizes: list[int], group: slice, build: Builder
) -> dict[Value, Value] | None:
    pieces = split.outputs[group]
    lanes = _Lanes(pieces, axis, sum(sizes[group]))
    best_steps, best_gain, exits = 0, 0, []
    while len(lanes.steps) < _MAX_STEPS and lanes.advance():
        found = lanes.exits()
        gain = len(lanes.steps) * (len(pieces) - 1) - len(found) + (len(pieces) == len(sizes))
        if gain > best_gain:
            best_steps, best_gain, exits = len(lanes.steps), gain, found
    if not best_steps:
        return None
    outer = build.split(
        split.inputs[0], [*sizes[: group.start], sum(sizes[group]), *sizes[group.stop :]], axis
    )
    joint = {pieces[0]: outer[group.start]}
    outer = outer[: group.start] + outer[group.start + 1 :]
    replacements = dict(zip(split.outputs[: group.start] + split.outputs[group.stop :], outer, strict=True))
    back = (pieces[0].rank or 0) - axis
    for peers in lanes.steps[:best_steps]:
        node, inputs = peers[0], []
        for first, *others in zip(*[peer.inputs for peer in peers], strict=True):
            differs = first.const is not None and any(other is not first for other in others)
            inputs.append(
                _side_by_side([first, *others], sizes[group], back, build)
                if differs
                else joint.get(first, first)
            )
        outputs = build.like_all(node, *inputs)
        joint.update(zip(node.outputs, outputs, strict=True))
    for value in exits:
        replacements.update(
            zip(lanes.across[value], build.split(joint[value], sizes[group], axis), strict=True)
        )
    if any(value in replacements for node in build.staged for value in node.inputs):
        return None  # The old Split would stay beside the new.
    return replacements


@SPLITS.rule("Slice", exact=True)
def work_before_slices(node: Node, build: Builder) -> Outcome:
    """What is done to each trimmed copy of a tensor, such as a mask, is done once to all of it."""
    x = node.inputs[0]
    work = node.output.sole_user(*UNARY, "Where") if len(x.uses) > 1 and not holds_sizes(x) else None
    if work is None or work.inputs[0] is not node.output or not all(map(is_single, work.inputs[1:])):
        return None
    # A Cast of strings can fail on those that the Slices leave out.
    if x.rank is None or work.output.rank != x.rank or not {x.dtype, work.output.dtype} <= MOVABLE:
        return None

    def is_alike(other: Node | None) -> bool:
        return (
            other is not None
            and same_work(other, work)
            and other.inputs[1:] == work.inputs[1:]
            and not is_quantized(other)
        )

    # Fixed bounds may keep little of the tensor. Computed ones that start at 0 trim it to a length.
    cuts = [cut for cut in siblings(node, "Slice") if is_alike(cut.output.sole_user(work.op))]
    is_done = any(map(is_alike, siblings(node, work.op)))
    cuts = [
        cut
        for cut in cuts
        if is_done or (cut.version >= 10 and cut.inputs[2].const is None and cut.inputs[1].scalar == 0)
    ]
    if len(cuts) + is_done < 2:
        return None
    whole = build.like(work, x, *work.inputs[1:])
    return {cut.output.users[0].output: build.like(cut, whole, *cut.inputs[1:]) for cut in cuts}
