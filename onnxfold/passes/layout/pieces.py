"""Stretches of a tensor along one axis, whichever operator cut them out."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.infer.shapes_indexing import Cut, cut_span, listed_cuts
from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim import product
from onnxfold.ops.accessors import axis_of
from onnxfold.rewrite import END, Builder
from onnxfold.tuples import NamedTuple


class Piece(NamedTuple):
    """`source[start:stop]` along `axis`, with both ends inside the source."""

    source: Value
    axis: int
    start: Dim
    stop: Dim


def cuts_of(node: Node) -> list[Cut] | None:
    """Return what a Slice asks of each axis that it does not keep whole."""
    shape, cuts = node.inputs[0].shape or (), listed_cuts(node)
    if cuts is None:
        return None
    return [cut for cut in cuts if cut.step != 1 or cut_span(cut, shape[cut.axis]) != (0, shape[cut.axis])]


def piece_of(node: Node) -> Piece | None:
    """Describe the result of a Slice, or of a Gather of consecutive constant indices."""
    source = node.inputs[0]
    if source.shape is None:
        return None
    if node.op == "Slice":
        cuts = cuts_of(node)
        if cuts is None or len(cuts) != 1 or cuts[0].step != 1:
            return None
        span = cut_span(cuts[0], source.shape[cuts[0].axis])
        return None if span is None else Piece(source, cuts[0].axis, span[0], span[0] + span[1])
    indices = node.inputs[1].ints if node.inputs[1].rank in (0, 1) else None
    if not indices or (axis := axis_of(node)) is None:
        return None
    first, size = indices[0], source.shape[axis]
    if indices != list(range(first, first + len(indices))) or first < 0 <= indices[-1]:
        return None
    if isinstance(size, int) and not -size <= first <= indices[-1] < size:
        return None
    start = first + size if first < 0 else first
    return Piece(source, axis, start, start + len(indices))


def drops_axis(node: Node) -> bool:
    """Tell whether a node is a Gather of one index, which also removes the axis."""
    return node.op == "Gather" and node.inputs[1].rank == 0


def extents(values: list[Value], axis: int) -> list[tuple[Dim, Dim]] | None:
    """Return where each value starts and stops when they lie end to end."""
    found: list[tuple[Dim, Dim]] = []
    start: Dim = 0
    for value in values:
        if value.shape is None or axis >= len(value.shape):
            return None
        found.append((start, start := start + value.shape[axis]))
    return found


def pieces_of_split(split: Node) -> list[Piece] | None:
    axis = axis_of(split)
    spans = None if axis is None else extents(split.outputs, axis)
    return None if axis is None or spans is None else [Piece(split.inputs[0], axis, *span) for span in spans]


def static_sizes(values: list[Value], axis: int) -> list[int] | None:
    """Return each value's size along an axis, if all are numbers."""
    sizes = [value.shape[axis] if value.shape and axis < len(value.shape) else None for value in values]
    numbers = [size for size in sizes if isinstance(size, int)]
    return numbers if len(numbers) == len(values) else None


def stage_piece(piece: Piece, build: Builder) -> Value | None:
    """Stage a Slice for a piece whose ends are fixed, counted from the front or from the back."""
    size = (piece.source.shape or ())[piece.axis]
    if piece.start == 0 and piece.stop == size:
        return piece.source
    start, stop = _fixed(piece.start, size), _fixed(piece.stop, size)
    if start is None or stop is None:
        return None
    return build.slice(piece.source, [start], [stop], [piece.axis])


def _fixed(position: Dim, size: Dim) -> int | None:
    if isinstance(position, int):
        return position
    from_back = position - size
    return (from_back or END) if isinstance(from_back, int) else None


def joining_axis(shapes: Sequence[Shape], rows: Shape) -> int | None:
    """Return the axis along which tensors join as their elements do after the leading axes `rows`."""
    first, count = shapes[0], product(rows)
    for axis in reversed(range(len(first))):
        rest = first[:axis], first[axis + 1 :]
        if product(rest[0]) == count and all(
            len(s) == len(first) and (s[:axis], s[axis + 1 :]) == rest for s in shapes
        ):
            return axis
    return None
