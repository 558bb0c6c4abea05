"""Move the bounds of a Slice or a Split, and constant indices, with the axis that they cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from onnxfold.infer import known_elements
from onnxfold.infer.registry import UnknownError
from onnxfold.infer.shapes_indexing import slice_cuts
from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim_math import floor_div
from onnxfold.passes.edit.dims.editor import BakedError, Editor, number, shape_of
from onnxfold.passes.edit.dims.extents import Extent, Extents, between, boundary
from onnxfold.passes.edit.dims.regrow import Regrower
from onnxfold.rewrite.builder import END

Known = Mapping[tuple[int, int], Extent]  # What is known of a node's results, by output and axis.
_NEARER = "a position in the second half of an axis counts from its end, and one in the first from its start"


class Cuts:
    def __init__(self, editor: Editor, extents: Extents, regrower: Regrower) -> None:
        self._regrower = regrower
        self._editor, self._build, self._extents = editor, editor.build, extents

    def _position(self, node: Node, extent: Extent, offset: int) -> Dim:
        old = number(extent.old)
        if (exact := boundary(extent, offset)) is not None:
            return exact
        if offset == 1 and old > 2:
            return offset
        if 2 * offset == old:
            self._editor.guessed(node, "a cut through the middle stays in the middle")
            return floor_div(extent.new, 2)
        self._editor.guessed(node, _NEARER)
        return offset if 2 * offset < old else extent.new - (old - offset)

    def _bound(self, node: Node, extent: Extent, bound: Dim) -> Dim:
        """Return a Slice's start or end."""
        if not isinstance(bound, int) or not isinstance(extent.old, int) or abs(bound) > extent.old:
            return bound
        position = self._position(node, extent, bound) if bound >= 0 else boundary(extent, extent.old + bound)
        if position is None:
            return bound
        from_end = position - extent.new
        return position if not isinstance(from_end, int) else from_end or END

    def slice(self, node: Node) -> Known:
        extents, found = self._extents.of(node.inputs[0]), {}
        try:
            cuts = slice_cuts(node)
        except UnknownError:
            raise BakedError("works along axes that are not known") from None
        starts: dict[int, Dim] = {}
        ends: dict[int, Dim] = {}
        for index, cut in enumerate(cuts):
            extent = extents[cut.axis]
            if not extent.moves:
                continue
            for bounds, old in ((starts, cut.start), (ends, cut.end)):
                if (new := self._bound(node, extent, old)) != old:
                    bounds[index] = new
            if isinstance(cut.start, int) and isinstance(cut.end, int) and isinstance(extent.old, int):
                first, last, _ = slice(cut.start, cut.end).indices(extent.old)
                if cut.step == 1 and (pieces := between(extent, first, last)):
                    found[0, cut.axis] = pieces
        for name, operand, bounds in (("starts", 1, starts), ("ends", 2, ends)):
            if bounds and node.version >= 10:
                node.set_input(operand, self._editor.with_entries(node.inputs[operand], bounds))
            elif bounds:
                if not all(isinstance(bound, int) for bound in bounds.values()):
                    raise BakedError("needs computed bounds: convert the model with --opset 11 first")
                node.set_attribute(name, tuple(bounds.get(i, old) for i, old in enumerate(node.attr(name))))
        return found

    def split(self, node: Node) -> Known:
        extents = self._extents.of(node.inputs[0])
        axis, given = node.attr("axis") % len(extents), node.input(1)
        extent, listed = extents[axis], node.attr("split") if given is None else known_elements(given)
        sizes = [size for size in listed or () if isinstance(size, int)]
        if not extent.moves or not sizes or len(sizes) < len(listed or ()):
            return {}
        offsets = [0, *accumulate(sizes)]
        positions = [boundary(extent, offset) for offset in offsets]
        if None in positions:
            positions = self._shared_out(node, extent, sizes)
        new = [(end or 0) - (start or 0) for start, end in pairwise(positions)]
        if node.version >= 13:
            node.set_input(1, self._editor.numbers(new))
        elif len(set(new)) == 1:
            node.set_attribute("split", None)
        else:
            self._into_slices(node, axis, [position or 0 for position in positions])
        parts = [between(extent, start, end) for start, end in pairwise(offsets)]
        return {(index, axis): part for index, part in enumerate(parts) if part is not None}

    def _shared_out(self, node: Node, extent: Extent, sizes: list[int]) -> list[Dim | None]:
        if len(set(sizes)) == 1:
            self._editor.guessed(node, "equal pieces stay equal")
            return [floor_div(extent.new, len(sizes)) * count for count in range(len(sizes) + 1)]
        if sizes.count(max(sizes)) > 1:
            raise BakedError(f"cuts the axis into {sizes}, and it is not known which of those change")
        self._editor.guessed(node, "the largest piece takes the change")
        largest = sizes.index(max(sizes))
        return [
            offset if index <= largest else extent.new - (sum(sizes) - offset)
            for index, offset in enumerate([0, *accumulate(sizes)])
        ]

    def _into_slices(self, node: Node, axis: int, positions: list[Dim]) -> None:
        """Before opset 13 a Split takes no computed sizes. It is left to cut nothing, and goes."""
        if self._build.opset < 10:
            raise BakedError("needs computed sizes: convert the model with --opset 13 first")
        for value, bounds in zip(node.outputs, pairwise(positions), strict=True):
            start, end = (self._editor.numbers([bound]) for bound in bounds)
            self._editor.take_over(value, self._build.op("Slice", node.inputs[0], start, end, [axis]))

    def index(self, node: Node) -> Known:
        """For Gather, GatherND and ScatterND. Indices that follow from the data stay as they are."""
        data, indices = node.inputs[:2]
        extents, is_gather = self._extents.of(data), node.op == "Gather"
        lead = node.attr("axis") % len(extents) if is_gather else node.attr("batch_dims", 0)
        shape = (*shape_of(indices), 1) if is_gather else shape_of(indices)
        moving = [extent for extent in extents[lead:][: number(shape[-1])] if extent.moves]
        if not moving or not self._regrower.is_constant(indices):
            return {}
        if is_gather and indices.const is None and set(shape) == {1}:  # It is computed from sizes.
            return {}
        if is_gather and indices.scalar is not None:
            node.set_input(1, self._one_index(node, moving[0], indices))
            return {}
        wanted = _spanning(shape[:-1], moving)
        for index in range(1, len(node.inputs)):
            node.set_input(index, self._regrower.regrown(node.inputs[index], wanted))
        if node.op == "ScatterND":
            return {(0, axis): extent for axis, extent in enumerate(extents)}
        return {(0, lead * is_gather + axis): extent for axis, extent in wanted.items()}

    def elements(self, node: Node) -> Known:
        """Indices of the data's own rank reach along the whole of each axis on which they had its size."""
        extents, indices = self._extents.of(node.inputs[0]), node.inputs[1]
        sizes, along = [extent.old for extent in self._extents.of(indices)], node.attr("axis") % len(extents)
        wanted = {axis: extent for axis, extent in enumerate(extents) if extent.old == sizes[axis]}
        if not self._regrower.is_constant(indices):
            wanted.pop(along, None)
        elif extents[along].moves and along not in wanted:
            raise BakedError(f"has constant indices into an axis of {extents[along].old}")
        for index in range(1, len(node.inputs)):
            node.set_input(index, self._regrower.regrown(node.inputs[index], wanted))
        return {}

    def _one_index(self, node: Node, extent: Extent, indices: Value) -> Value:
        if indices.scalar <= 0:
            return indices
        position = self._position(node, extent, indices.scalar)
        if isinstance(from_end := position - extent.new, int):
            position = from_end
        listed = self._build.cast(self._editor.numbers([position]), indices.dtype)
        return self._build.reshape(listed, [1] * (indices.rank or 0))


def _spanning(shape: Shape, moving: Sequence[Extent]) -> dict[int, Extent]:
    """Find for each indexed axis the axis of the indices that runs along the whole of it."""
    wanted: dict[int, Extent] = {}
    for extent in reversed(moving):
        axes = [axis for axis, size in enumerate(shape) if size == extent.old and axis not in wanted]
        if not axes:
            raise BakedError(f"has constant indices into an axis of {extent.old}")
        wanted[axes[-1]] = extent
    return wanted
