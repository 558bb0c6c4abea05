"""Where in each tensor the batch lies, and how to put it elsewhere.

A value's `shape` stays the one that it has in the source. At run time, one of its axes holds the
new batch in place of the old, perhaps merged with other sizes.
"""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Dim, Shape, Value
from onnxfold.ir.dim import product, symbol
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops.traits import DEQUANTIZE, ELEMENTWISE, QUANTIZE
from onnxfold.passes.edit.dims.editor import BakedError, Editor, number, shape_of
from onnxfold.tuples import NamedTuple


class Place(NamedTuple):
    """An axis whose size is `outer` times the batch times the rest, in that order."""

    axis: int
    outer: Dim = 1
    is_sure: bool = False  # The exporter had the batch on just this axis. A Reshape can leave that open.

    def lead(self, shape: Shape) -> Dim:
        """Count the blocks that come before the batch in memory. A Reshape keeps this."""
        return product(shape[: self.axis]) * self.outer


class Places(dict[Value, Place]):
    """The values that hold a batch. `old` is the source's, and `new` stands for any other."""

    def __init__(self, editor: Editor, old: int) -> None:
        self.editor, self._build = editor, editor.build
        self.old, self.new = old, symbol("batch")

    def put(self, value: Value, shape: Shape | None, place: Place) -> Value:
        value.shape, value.symbolic, self[value] = shape, None, place
        if shape is not None:
            self.editor.offer_all(value, but=place.axis)
            if (item := exact_div(shape[place.axis], self.old)) is not None:
                self.editor.offer(value, place.axis, item * self.new)
        return value

    def sizes(self, shape: Shape, place: Place) -> Shape:
        """Return the shape at run time."""
        size = self._divided(shape[place.axis], self.old) * self.new
        return (*shape[: place.axis], size, *shape[place.axis + 1 :])

    def _divided(self, size: Dim, by: Dim) -> Dim:
        if (quotient := exact_div(size, by)) is None:
            raise BakedError("hides the batch in a size that is not known")
        return quotient

    def after_reshape(self, lead: Dim, shape: Shape) -> list[Place]:
        """Return the places that a Reshape to this shape can mean. Axes of the batch's own are first."""
        found = []
        for axis, size in enumerate(shape):
            outer = exact_div(lead, product(shape[:axis]))
            if outer is not None and exact_div(size, outer * self.old) is not None:
                found.append(Place(axis, outer))
        return sorted(found, key=lambda place: (shape[place.axis] != self.old, place.outer != 1))

    def moved(self, value: Value, shape: Shape, place: Place) -> Value:
        """Reshape each item of a batch, and lay the batch at this place."""
        had, source = shape_of(value), self[value]
        if (had, source[:2]) == (shape, place[:2]):
            return value
        sizes, moved = self.sizes(had, source), value
        before, after = source.lead(had), place.lead(shape)
        count = self._divided(product(had), self.old)
        if before != after:
            is_direct = exact_div(after, before) is not None or exact_div(before, after) is not None
            for start, end in [(before, after)] if is_direct else [(before, 1), (1, after)]:
                moved, sizes = self._transposed(moved, sizes, start, end, count)
        moved = self.editor.reshape(moved, sizes, self.sizes(shape, place))
        return self.put(self._build.op("Identity", value) if moved is value else moved, shape, place)

    def _transposed(
        self, value: Value, sizes: Shape, start: Dim, end: Dim, count: Dim
    ) -> tuple[Value, Shape]:
        blocks: Shape
        if (passed := exact_div(end, start)) is not None:
            blocks = (start, self.new, passed, self._divided(count, end))
        else:
            blocks = (end, self._divided(start, end), self.new, self._divided(count, start))
        swapped = self._build.transpose(self.editor.reshape(value, sizes, blocks), [0, 2, 1, 3])
        return swapped, (blocks[0], blocks[2], blocks[1], blocks[3])

    def spread(self, value: Value, shape: Shape, place: Place, size: Dim) -> Value:
        """Give a value of this shape, but for axes of 1, the batch at a place on an axis of this size."""
        axis, editor = place.axis, self.editor
        if value in self and (shape[axis] != 1 or size == 1):
            return self.moved(value, shape, place)
        whole = (place.outer, self.new, self._divided(size, place.outer * self.old))
        parts: Shape
        if value in self:
            value = self.moved(value, shape, Place(axis))
            had, parts = self.sizes(shape, Place(axis)), (1, self.new, 1)
        else:
            had, parts = shape_of(value), (whole[0], 1, whole[2])
            if self.old > 1:
                value, had = self._one_item(value, shape, axis, parts)
        # Factors of 1 need no axis.
        kept = [index for index, factor in enumerate(whole) if factor != 1]
        head, tail = shape[:axis], shape[axis + 1 :]
        value = editor.reshape(value, had, (*head, *[parts[index] for index in kept], *tail))
        repeats = [whole[index] if parts[index] == 1 else 1 for index in kept]
        value = editor.expand(value, [1] * len(head) + repeats + [1] * len(tail))
        result = (*head, size, *tail)
        value = editor.reshape(value, (*head, *[whole[i] for i in kept], *tail), self.sizes(result, place))
        return self.put(value, result, place)

    def _one_item(self, value: Value, shape: Shape, axis: int, parts: Shape) -> tuple[Value, Shape]:
        """Undo an exporter's repeating of a constant for each item of the old batch."""
        blocks = (*shape[:axis], parts[0], self.old, parts[2], *shape[axis + 1 :])
        item = (*blocks[: axis + 1], 1, *blocks[axis + 2 :])
        if value.const is not None:
            array = value.const.numpy().reshape([number(size) for size in blocks])
            first = array.take([0], axis + 1)
            if np.array_equal(np.broadcast_to(first, array.shape), array, equal_nan=array.dtype.kind == "f"):
                return self._build.const(first, stem=value.name), item
        elif _is_repeated(value, axis - len(shape)):
            split = self.editor.reshape(value, shape_of(value), blocks)
            return self._build.slice(split, [0], [1], [axis + 1]), item
        if value in value.graph.inputs and value.graph.owner is None:
            raise BakedError(f"also reads the input {value.name!r}: give that the new batch too")
        raise BakedError(f"reads {value.name!r}, which differs between the {self.old} items of the old batch")

    def in_front(self, value: Value) -> Value:
        """Return a value with the batch on a new first axis, followed by the shape of one item."""
        shape, place = shape_of(value), self.get(value, Place(0))
        if self.old > 1:
            item = self._divided(shape[place.axis], self.old)
            shape = (*shape[: place.axis], item, *shape[place.axis + 1 :])
        return self.spread(value, (self.old, *shape), Place(0), self.old)


def _is_repeated(value: Value, axis: int, depth: int = 16) -> bool:
    """Tell whether all slices along an axis, counted from the end, are the same."""
    shape, node = shape_of(value), value.producer
    if len(shape) < -axis or shape[axis] == 1:
        return True
    if (array := value.array) is not None:
        return bool((array == array.take([0], axis)).all())
    if node is None or not depth:
        return False
    if node.op in ("Expand", "Tile", "Identity"):
        return _is_repeated(node.inputs[0], axis, depth - 1)
    if node.op in DEQUANTIZE | QUANTIZE:
        return node.inputs[1].rank == 0 and _is_repeated(node.inputs[0], axis, depth - 1)
    if node.op in ELEMENTWISE:
        return all(_is_repeated(operand, axis, depth - 1) for operand in node.inputs if operand.name)
    return node.op == "ConstantOfShape"
