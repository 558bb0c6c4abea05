"""Let the readers of an input take it as the caller gives it: in another channel order, or as int32."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import broadcasts, is_training
from onnxfold.ops.traits import (
    COMPARISONS,
    COPYING,
    DEQUANTIZE,
    ELEMENTWISE,
    QUANTIZE,
    SHAPE_READERS,
    named,
)
from onnxfold.passes.common.ranges import holds_exactly, range_of
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.edit.definitions import FOLD_EDITS
from onnxfold.passes.edit.dims.lanes import Lane, known_lanes
from onnxfold.rewrite import Builder, Outcome

_MOST_CHANNELS = 4
_KEEPING_CHANNELS = ELEMENTWISE | QUANTIZE | DEQUANTIZE | named("Identity Pad Resize Slice Transpose")
# The position of the indices, whose type is no other operand's.
_INDICES = dict.fromkeys(("Gather", "GatherElements", "Scatter", "ScatterElements"), 1)
_INDICES["com.microsoft::GatherBlockQuantized"] = 1
# The operands that share a type. Each result is one of their elements, or a comparison of two.
_SELECTING = {
    **dict.fromkeys(COPYING, slice(1)),
    **dict.fromkeys(COMPARISONS | named("Clip Concat Max Min"), slice(None)),
    "Where": slice(1, None),
}


def _readers_in_order(values: Mapping[Value, object]) -> Iterator[Node]:
    """Yield each reader once, after all that it depends on. The caller adds the outputs to follow."""
    waiting: list[tuple[list[int], int, Node]] = []
    seen: set[Node] = set()
    fresh = list(values)
    while True:
        for node in (node for value in fresh for node in value.users if node not in seen):
            seen.add(node)
            heapq.heappush(waiting, (_position(node), len(seen), node))
        if not waiting:
            return
        yield (node := heapq.heappop(waiting)[2])
        fresh = [value for value in node.outputs if value in values]


def _position(node: Node) -> list[int]:
    owner = node.graph.owner
    return [*(_position(owner) if owner else ()), node.order]


@FOLD_EDITS.rule("Gather", exact=True)
def fold_channel_order(node: Node, build: Builder) -> Outcome:
    """Another order of a few channels goes into the weights of the first layers."""
    (x, indices), order = node.inputs, node.inputs[1].ints
    if order is None or len(order) > _MOST_CHANNELS or indices.rank != 1 or not x.shape:
        return None
    axis = node.attr("axis") % len(x.shape)
    if x.shape[axis] != len(order) or sorted(order) != list(range(len(order))):
        return None
    return _Channels(build, np.argsort(order).tolist()).absorb(node.output, x, axis)


class _Channels:
    """`order` turns a constant for the reordered channels into one for the channels as they come."""

    def __init__(self, build: Builder, order: Sequence[int]) -> None:
        self._build, self._order = build, order
        self._owed: dict[Value, tuple[Value, int]] = {}  # What stands for a value, and its channel axis.

    def absorb(self, old: Value, new: Value, axis: int) -> dict[Value, Value] | None:
        self._owed[old] = new, axis
        settled: dict[Value, Value] = {}
        for node in _readers_in_order(self._owed):
            index = next(index for index, value in enumerate(node.inputs) if value in self._owed)
            lane = None if node.frozen else _channel_lane(node, index, self._owed[node.inputs[index]][1])
            with self._build.inside(node.graph):
                operands = lane and [
                    self._operand(settled.get(v, v), i, lane) for i, v in enumerate(node.inputs)
                ]
                if lane is None or not operands or None in operands:
                    return None
                result = self._build.like(node, *operands)
            if lane.outputs:
                self._owed[node.output] = result, lane.outputs[0]
            else:
                settled[node.output] = result
        return settled

    def _operand(self, value: Value, index: int, lane: Lane) -> Value | None:
        axis = lane.inputs.get(index, -1)
        if value in self._owed:
            return self._owed[value][0] if self._owed[value][1] == axis else None
        return value if axis < 0 or (value.shape and value.shape[axis] == 1) else self._reordered(value, axis)

    def _reordered(self, value: Value, axis: int) -> Value | None:
        order = self._order
        if value.shape is None or value.shape[axis] != len(order):
            return None
        if can_rewrite(value) and not dtypes.is_packed(value.dtype):
            return self._build.derive(lambda array: array.take(order, axis), value)
        node = value.sole_producer(*QUANTIZE, *DEQUANTIZE, "Cast")
        if node is None or not any(lane.inputs == {0: axis} for lane in known_lanes(node)):
            return None
        stored = self._reordered(node.inputs[0], axis)
        return stored and self._build.like(node, stored, *node.inputs[1:])


def _channel_lane(node: Node, index: int, axis: int) -> Lane | None:
    """Return where a node has the channels of an operand. A layer that sums over them has no outputs."""
    if len(node.outputs) != 1 or not broadcasts(node):
        return None
    rank, second = node.inputs[0].rank, node.inputs[-1].rank
    if node.op in SHAPE_READERS:
        return Lane({0: axis}, ())
    if node.op == "Conv" and node.attr("group") == 1:
        return Lane({0: 1, 1: 1}, ())
    if node.op == "Gemm":
        return Lane({0: 1 - node.attr("transA"), 1: node.attr("transB")}, ())
    if node.op == "MatMul" and rank and second == 2:
        return Lane({0: rank - 1, 1: 0}, ())
    if node.op == "BatchNormalization" and not is_training(node) and node.inputs[1].rank == 1:
        return Lane({0: 1} | dict.fromkeys(range(1, 5), 0), (1,))
    lanes = known_lanes(node) if node.op in _KEEPING_CHANNELS else []
    return next((lane for lane in lanes if lane.inputs.get(index) == axis), None)


@FOLD_EDITS.rule("Cast", exact=True)
def read_int32_input(node: Node, build: Builder) -> Outcome:
    """An int32 input is not widened where all that reads it only moves, compares, casts or indexes."""
    if not _widens_input(node):
        return None
    narrow = {node.output: node.inputs[0]}
    settled: dict[Value, Value] = {}
    for reader in _readers_in_order(narrow):
        operands = None if reader.frozen else _narrow_operands(reader, narrow, build)
        if operands is None:
            return None
        with build.inside(reader.graph):
            results = build.like_all(reader, *[settled.get(value, value) for value in operands])
        # The types of the old results may not have been inferred yet.
        selects = any(value in narrow for value in reader.inputs[_SELECTING.get(reader.op, slice(0))])
        found = narrow if selects and reader.op not in COMPARISONS else settled
        found.update(zip(reader.outputs, results, strict=True))
    return settled


def _widens_input(cast: Node) -> bool:
    x = cast.inputs[0]
    return (x.dtype, cast.output.dtype) == (dtypes.INT32, dtypes.INT64) and x.producer is None


def _narrow_operands(node: Node, narrow: Mapping[Value, Value], build: Builder) -> list[Value] | None:
    positions = range(len(node.inputs))
    shared = positions[_SELECTING.get(node.op, slice(0))]
    alone = 0 if node.op in SHAPE_READERS | {"Cast"} else _INDICES.get(node.op)
    given = [index for index in positions if node.inputs[index] in narrow]
    if any(index not in shared and index != alone for index in given):
        return None
    operands = [narrow.get(value, value) for value in node.inputs]
    for index in shared if any(index in shared for index in given) else ():
        value = operands[index]
        if (cast := value.made_by("Cast")) is not None and _widens_input(cast):
            operands[index] = cast.inputs[0]
        elif value.ints is not None and holds_exactly(dtypes.INT32, range_of(value)):
            operands[index] = build.const(value.array, dtypes.INT32)
        elif value.name and value.dtype != dtypes.INT32:
            return None
    return operands
