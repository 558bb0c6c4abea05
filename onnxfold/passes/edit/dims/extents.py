"""An axis's size in the source and in the edited model, and what it was merged or joined from."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnxfold.ir import Dim, Shape, Value
from onnxfold.ir.dim import product, total
from onnxfold.ir.dim_math import exact_div, floor_div
from onnxfold.passes.edit.dims.editor import BakedError, number, shape_of
from onnxfold.tuples import NamedTuple


class Extent(NamedTuple):
    old: Dim
    new: Dim
    factors: tuple[Extent, ...] = ()  # The axes that a Reshape merged into it, the outermost first.
    pieces: tuple[Extent, ...] = ()  # Those that a Concat joined.

    @property
    def moves(self) -> bool:
        return self.old != self.new


def fixed(size: Dim) -> Extent:
    return Extent(size, size)


def merged(factors: Sequence[Extent]) -> Extent:
    if len(factors) == 1:
        return factors[0]
    whole = Extent(product(factor.old for factor in factors), product(factor.new for factor in factors))
    return whole._replace(factors=tuple(factors)) if whole.moves else whole


def joined(parts: Sequence[Extent]) -> Extent:
    if len(parts) == 1:
        return parts[0]
    pieces = tuple(piece for part in parts for piece in part.pieces or (part,))
    whole = Extent(total(piece.old for piece in pieces), total(piece.new for piece in pieces))
    return whole._replace(pieces=pieces) if whole.moves else whole


def new_sizes(extents: Sequence[Extent]) -> Shape:
    return tuple(extent.new for extent in extents)


class Extents(dict[Value, tuple[Extent, ...]]):
    """The values that have an axis that moves. Any other has the shape that it has in the source."""

    def of(self, value: Value) -> tuple[Extent, ...]:
        return self[value] if value in self else tuple(map(fixed, shape_of(value)))


def regrouped(
    extents: Sequence[Extent], shape: Shape, open_axes: Collection[int] = ()
) -> tuple[list[Extent], bool]:
    """Return the axes after a Reshape whose result has this shape in the source, and whether that is a guess.

    Where an axis that moves is cut in two, the outer part moves, unless the target leaves the inner one open.
    """
    left = [factor for extent in extents for factor in extent.factors or (extent,) if factor != fixed(1)][
        ::-1
    ]
    result: list[Extent] = []
    is_guess = False
    for axis, size in enumerate(shape):
        taken: list[Extent] = []
        while size != 1:
            if not left:
                raise BakedError("regroups its axes in a way that cannot be followed")
            factor = left.pop()
            if (rest := exact_div(size, factor.old)) is not None:
                taken.append(factor)
                size = rest
            elif (rest := exact_div(factor.old, size)) is not None:
                inner_moves = axis not in open_axes and _opens_within(rest, shape, axis + 1, open_axes)
                is_guess |= factor.moves and not inner_moves and axis not in open_axes
                outer, inner = _cut(factor, size, rest, inner_moves)
                taken.append(outer)
                left.append(inner)
                size = 1
            elif left:
                both = merged([factor, left.pop()])
                if both.moves and (swapped := _by_equal_sizes(extents, shape)):
                    return swapped, False
                is_guess |= both.moves
                left.append(Extent(both.old, both.new))
            else:
                raise BakedError("regroups its axes in a way that cannot be followed")
        # An axis that moves may have shrunk to 1. Each takes an axis of 1, while there are any.
        has_room = shape[axis + 1 : axis + 2] == (1,)
        while left and left[-1].old == 1 and not (has_room and (taken or not result)):
            taken.append(left.pop())
        result.append(merged(taken))
    if left:
        raise BakedError("drops an axis that now has another size")
    return result, is_guess


def _by_equal_sizes(extents: Sequence[Extent], shape: Shape) -> list[Extent] | None:
    """A Reshape that does not regroup, as from [steps, width] to [width, steps], may still name each size."""
    moving = {extent.old: extent for extent in extents if extent.moves}
    if all(shape.count(old) == sum(extent.old == old for extent in extents) == 1 for old in moving):
        return [moving.get(size, fixed(size)) for size in shape]
    return None


def _opens_within(size: Dim, shape: Shape, start: int, open_axes: Collection[int]) -> bool:
    """Tell whether an open axis is among those that a factor of this size is spread over."""
    for axis in range(start, len(shape)):
        rest = exact_div(size, shape[axis])
        if axis in open_axes or rest is None or rest == 1:
            return axis in open_axes
        size = rest
    return False


def _cut(factor: Extent, outer: Dim, inner: Dim, inner_moves: bool) -> tuple[Extent, Extent]:
    if not factor.moves:
        return fixed(outer), fixed(inner)
    if inner_moves:
        return fixed(outer), Extent(inner, floor_div(factor.new, outer))
    return Extent(outer, floor_div(factor.new, inner)), fixed(inner)


def boundary(extent: Extent, offset: int) -> Dim | None:
    """Return where an offset now lies, if it is at an end of the axis or of a piece, or in a fixed piece."""
    start: Dim = 0
    for piece in extent.pieces or (extent,):
        if offset == 0:
            return start
        size = number(piece.old)
        if offset < size:
            return None if piece.moves else start + offset
        offset, start = offset - size, start + piece.new
    return extent.new


def between(extent: Extent, start: int, end: int) -> Extent | None:
    """Return the pieces that lie between two offsets, if those are where pieces meet."""
    pieces = extent.pieces or (extent,)
    offsets = [total(piece.old for piece in pieces[:count]) for count in range(len(pieces) + 1)]
    if start not in offsets or end not in offsets or start >= end:
        return None
    return joined(pieces[offsets.index(start) : offsets.index(end)])
