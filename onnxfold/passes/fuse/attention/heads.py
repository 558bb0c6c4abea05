"""Stage an operand of attention in a layout that the fused operators take, with the broadcasts they lack."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfold.ir import Dim, Shape, Value
from onnxfold.ir.dim import product
from onnxfold.ops.traits import REORDERING
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.passes.fuse.views import View, advance, origins, whole
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

SWAP_HEADS = (0, 2, 1, 3)  # Between [batch, heads, sequence, size] and [batch, sequence, heads, size].
_MAX_AFTER = 5


class Heads(NamedTuple):
    """A `[batch, heads, sequence, size]` view of a base, with repeated heads taken only once."""

    base: Value
    base_shape: Shape
    view: View
    number: int


def readings(operand: Value, shape: Shape, sizes: Sizes, transposed: bool = False) -> Iterator[Heads]:
    """Yield each way to see an operand as heads. It has the elements of `shape`; keys come `transposed`."""
    for base, found in origins(operand, sizes):
        view = found.reshaped(shape)
        if view is None:
            continue
        view = view.transposed((0, 1, 3, 2)) if transposed else view
        if view.axes[1] and view.axes[1][-1].stride == 0:
            view = view.with_axis(1, view.axes[1][:-1])
        count = view.shape[1]
        if isinstance(count, int) and all(len(axis) <= 1 for axis in view.axes):
            yield Heads(base, sizes.of(base) or (), view, count)


def as_separate(build: Builder, heads: Heads) -> Value | None:
    """Stage `[batch, heads, sequence, size]`, if the base is that but for the order of its axes."""
    if len(heads.base_shape) != 4 or heads.view.offset != 0:
        return None
    unused, perm = dict(enumerate(whole(heads.base_shape).axes)), []
    for axis in heads.view.axes:
        position = next((index for index, runs in unused.items() if runs == axis), None)
        if position is None:
            return None
        perm.append(position)
        del unused[position]
    return build.transpose(heads.base, perm)


def as_packed(build: Builder, heads: Heads) -> Value | None:
    """Stage `[batch, sequence, heads * size]`."""
    batch, _, length, size = heads.view.shape
    shape, start = heads.base_shape, heads.view.offset
    width = product(shape[2:])
    if not (isinstance(size, int) and isinstance(width, int) and isinstance(start, int)):
        return None
    used = heads.number * size
    for perm in ((0, 1, 2), (1, 0, 2)) if len(shape) > 2 and start + used <= width else ():
        rows = whole((*shape[:2], width)).transposed(perm).narrowed(2, start, used)
        split = rows and rows.reshaped((batch, length, heads.number, size))
        if rows and split and rows.shape[0] == batch and split.transposed(SWAP_HEADS).axes == heads.view.axes:
            packed = heads.base if len(shape) == 3 else build.reshape(heads.base, [0, 0, width])
            packed = build.transpose(packed, perm)
            return packed if used == width else build.slice(packed, [start], [start + used], [2])
    separate = as_separate(build, heads)
    if separate is None:
        return None
    perm4 = separate.producer.attr("perm") if separate is not heads.base and separate.producer else range(4)
    return build.reshape(build.transpose(heads.base, [perm4[axis] for axis in SWAP_HEADS]), [0, 0, used])


def unpacked(build: Builder, packed: Value, count: int, size: int) -> Value:
    """Stage `[batch, heads, sequence, size]` from the packed layout."""
    return build.transpose(build.reshape(packed, [0, 0, count, size]), SWAP_HEADS)


def packed_readers(
    build: Builder, result: Value, shape: Shape, packed: Value, sizes: Sizes
) -> Iterator[tuple[Value, Value]]:
    """Yield the values after a result of this 4-D shape that pack it, each with its equal in `packed`."""
    batch, count, length, size = shape
    order = whole(shape).transposed(SWAP_HEADS).order
    view = whole(shape).reshaped(sizes.of(result) or ())
    value = result
    for _ in range(_MAX_AFTER):
        if view is None:
            return
        if view.order == order and view.shape == (batch, length, count * size):
            yield value, packed
        elif view.order == order and view.shape == (batch, length, count, size):
            assert isinstance(count, int) and isinstance(size, int)
            yield value, build.reshape(packed, [0, 0, count, size])
        user = value.sole_user(*REORDERING)
        if user is None:
            return
        view, value = advance(view, user.output, sizes), user.output


class Extent(NamedTuple):
    """One axis of an operand, counted from the front."""

    value: Value
    axis: int
    size: Dim


class Enlarger:
    """Stages each target shape once, so that it counts once against a fusion."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._shapes: dict[tuple[Extent, int], Value] = {}

    def enlarged(self, own: Extent, full: Dim, operands: Sequence[Extent]) -> Value:
        """Stage a value with its axis broadcast against those of the operands, which gives `full`."""
        x = own.value
        if own.size == full:
            return x
        others = {other.size: other for other in operands if other.size not in (1, own.size)}
        for other in [others[full]] if full in others else others.values():
            x = self._build.op("Expand", x, self._shape(other, (own.value.rank or 0) - own.axis - 1))
        return x

    def _shape(self, extent: Extent, ones: int) -> Value:
        build = self._build
        if isinstance(extent.size, int):
            return build.const([extent.size, *[1] * ones])
        if (extent, ones) not in self._shapes:
            size = build.op("Shape", extent.value, start=extent.axis or None, end=extent.axis + 1)
            self._shapes[extent, ones] = build.concat([size, build.const([1] * ones)], 0)
        return self._shapes[extent, ones]
