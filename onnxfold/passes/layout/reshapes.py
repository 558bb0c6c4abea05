"""Move Reshapes across elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim import product
from onnxfold.ops.accessors import broadcasts, pad_amounts
from onnxfold.ops.axes import data_inputs
from onnxfold.ops.traits import BROADCASTING, ELEMENTWISE, RESHAPES
from onnxfold.passes.common.matching import is_single
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.definitions import MOVE
from onnxfold.passes.layout.neighbours import (
    MAX_READERS,
    MOVABLE,
    holds_sizes,
    readers_among,
    would_broadcast_slowly,
)
from onnxfold.passes.layout.region_search import convert_region
from onnxfold.passes.layout.regions import Change
from onnxfold.passes.layout.routes import Hop
from onnxfold.passes.layout.spelling import extra_ones, reshaped_constant
from onnxfold.rewrite import Builder, Outcome


class _View(Change):
    """Tensors of the shape `old` take the shape `new`."""

    patience = 24

    def __init__(self, old: Shape, new: Shape, build: Builder) -> None:
        super().__init__((old, new), build)
        self._old, self._new = old, new

    def hops_in(self, shape: Shape) -> list[Hop]:
        return [Hop(self._old, self._new)]

    def hop_out(self, shape: Shape) -> Hop:
        return Hop(self._new, self._old)

    def carried(self, node: Node) -> Sequence[int] | None:
        if node.op not in ELEMENTWISE or node.output.shape != self._old or node.output.dtype not in MOVABLE:
            return None
        if would_broadcast_slowly(node, self._new, self.build):
            return None
        carried = []
        for index, value in enumerate(data_inputs(node)):
            if is_single(value) and (value.rank or 0) <= len(self._new) and value.shape != self._old:
                continue
            if value.const is None:
                if value.shape != self._old or value.dtype not in MOVABLE:
                    return None
            elif not can_rewrite(value) or self._constant_shape(value) is None:
                return None
            carried.append(index)
        return carried if any(node.inputs[index].const is None for index in carried) else None

    def rebuild(self, node: Node, inputs: list[Value], build: Builder) -> list[Value]:
        for index in self.carried(node) or ():
            if node.inputs[index].const is not None:
                inputs[index] = reshaped_constant(
                    inputs[index], self._constant_shape(inputs[index]) or [], build
                )
        return build.like_all(node, *inputs)

    def _constant_shape(self, value: Value) -> list[int] | None:
        """Return the shape in which a constant meets the same elements of the new view."""
        sizes = value.static_shape or ()
        sizes = (1,) * (len(self._old) - len(sizes)) + sizes
        varying = [axis for axis, size in enumerate(sizes) if size != 1]
        if not varying:
            return [1] * len(self._new)
        first, end = varying[0], varying[-1] + 1
        if sizes[first:end] != self._old[first:end] or 0 in sizes:
            return None
        outer, inner = product(self._old[:first]), product(self._old[end:])
        for start in range(len(self._new)):
            if product(self._new[:start]) == outer:
                for stop in range(start + 1, len(self._new) + 1):
                    middle = _numbers(self._new[start:stop])
                    if (
                        middle
                        and math.prod(middle) == math.prod(sizes)
                        and product(self._new[stop:]) == inner
                    ):
                        return middle + [1] * (len(self._new) - stop)
        return None


def _numbers(sizes: Sequence[Dim]) -> list[int] | None:
    numbers = [size for size in sizes if isinstance(size, int)]
    return numbers if len(numbers) == len(sizes) else None


@MOVE.rule(*sorted(RESHAPES), exact=True)
def move_reshapes(node: Node, build: Builder) -> Outcome:
    """Elementwise operators work on another shape where that lets the Reshapes around them merge."""
    before, after = node.inputs[0].shape, node.output.shape
    if before is None or after is None or before == after or holds_sizes(node.output):
        return None
    readers = readers_among(node.output, ELEMENTWISE)
    if readers and (moved := convert_region(readers, _View(after, before, build), build)):
        return moved
    maker = node.inputs[0].made_by(*ELEMENTWISE)
    return None if maker is None else convert_region([maker], _View(before, after, build), build)


@MOVE.rule("Unsqueeze", "Reshape", exact=True)
def drop_leading_ones(node: Node, build: Builder) -> Outcome:
    """Leading axes of size 1 need not be added where every reader would broadcast to them anyway."""
    x, padded = node.inputs[0], node.output
    if x.shape is None or not padded.shape or padded.shape[0] != 1 or holds_sizes(padded):
        return None
    added = len(padded.shape) - len(x.shape)
    if added <= 0 or padded.shape != (1,) * added + x.shape or len(padded.uses) > MAX_READERS:
        return None
    readers = padded.users
    for reader in readers:
        if reader.op not in BROADCASTING or reader.frozen or not broadcasts(reader) or is_quantized(reader):
            return None
        if not any(value is not padded and (value.rank or 0) >= len(padded.shape) for value in reader.inputs):
            return None
        if any(value.producer in readers for value in reader.inputs):
            return None
    replacements = {}
    for reader in readers:
        with build.inside(reader.graph):
            replacements[reader.output] = build.like(
                reader, *[x if v is padded else v for v in reader.inputs]
            )
    return replacements


@MOVE.rule("Unsqueeze", "Reshape", exact=True)
def unsqueeze_before_pad(node: Node, build: Builder) -> Outcome:
    """Axes of size 1 are added before a Pad, where they meet another Reshape or let the Pad reach a Conv."""
    pad = node.inputs[0].sole_producer("Pad")
    if pad is None or pad.output.shape is None or node.output.shape is None:
        return None
    added, pads, x = extra_ones(node.output.shape, pad.output.shape), pad_amounts(pad), pad.inputs[0]
    if not added or pads is None or len(pads) != 2 * len(pad.output.shape) or is_quantized(pad):
        return None
    reaches_conv = pad.attr("mode") == "constant" and node.output.sole_user("Conv") is not None
    if not (reaches_conv or x.made_by(*RESHAPES)) or holds_sizes(x):
        return None
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    for axis in added:
        before.insert(axis, 0)
        after.insert(axis, 0)
    return build.pad(build.unsqueeze(x, added), before + after, like=pad)
