"""Read a scatter as the assignment to a slice that it was exported from, and spell that with Concat."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.infer.shapes_indexing import Cut, cut_span
from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim import Poly, terms_of
from onnxfold.ir.dim_bounds import at_least, is_nonzero
from onnxfold.ops.accessors import axis_of
from onnxfold.ops.traits import RESHAPES
from onnxfold.passes.shapes.boxes import Run, box_shape, differ_by_ones, partial_runs, runs_of, with_ones
from onnxfold.passes.shapes.index_grids import coordinates_of, grid_of
from onnxfold.passes.shapes.recipes import stage_dims
from onnxfold.rewrite import END, Builder
from onnxfold.tuples import NamedTuple


class Assignment(NamedTuple):
    """`data[cuts] = updates`. On a dynamic axis, a negative start counts from the back."""

    node: Node
    cuts: list[Run]  # For the axes that are not covered in full.
    given: Shape  # Of the updates.
    box: Shape
    # False if the cut may pass the end of its axis: that is no error where another axis leaves no index.
    fits: bool

    def piece(self, build: Builder, updates: Value) -> Value:
        """Stage the updates in the shape of the box."""
        if (reshape := updates.made_by(*RESHAPES)) is not None and reshape.inputs[0].shape == self.box:
            return reshape.inputs[0]
        return with_ones(build, updates, self.given, self.box)[0]


def assignment_of(scatter: Node) -> Assignment | None:
    """Read a scatter whose indices visit each position of a box once, in order."""
    data, indices, _ = scatter.inputs
    shape, listed = data.shape, indices.shape
    if not shape or not listed or scatter.attr("reduction", "none") != "none":
        return None
    if scatter.op == "ScatterND":
        coordinates = coordinates_of(indices)
        runs = runs_of(coordinates) if coordinates and len(coordinates) <= len(shape) else None
        given = (*listed[:-1], *shape[len(runs or ()) :])
    else:
        runs, given = _runs_of_elements(scatter, listed), listed
    placed = [found for run in runs or () if (found := _placed(run, shape[run.axis])) is not None]
    if not runs or len(placed) < len(runs) or not differ_by_ones(box := box_shape(placed, shape), given):
        return None
    cuts = partial_runs(placed, shape)
    fits = all(
        at_least(shape[cut.axis], cut.start + cut.length if at_least(cut.start, 0) else -cut.start)
        or all(is_nonzero(run.length) for run in placed if run is not cut)
        for cut in cuts
    )
    return Assignment(scatter, cuts, given, box, fits) if fits or len(cuts) == 1 else None


def _runs_of_elements(scatter: Node, listed: Shape) -> list[Run] | None:
    axis, grid = axis_of(scatter), grid_of(scatter.inputs[1])
    if axis is None or grid is None or len(listed) != scatter.inputs[0].rank:
        return None
    if grid.steps != tuple(int(place == axis and size != 1) for place, size in enumerate(listed)):
        return None
    return [Run(place, grid.start if place == axis else 0, size) for place, size in enumerate(listed)]


def _placed(run: Run, size: Dim) -> Run | None:
    """Count from the front where that gives a number; None for a run that wraps, or is out of range."""
    start, stop = run.start, run.start + run.length
    if at_least(start, 0):
        return None if isinstance(stop - size, int) and not at_least(size, stop) else run
    if isinstance(start, Poly) or isinstance(stop, Poly) or stop > 0:
        return None
    return run if isinstance(size, Poly) else run._replace(start=start + size) if start >= -size else None


def stage_assignment(assignment: Assignment, build: Builder) -> Value | None:
    """Stage Slices of what stays and a Concat with the updates, for each axis that is cut."""
    data, _, updates = assignment.node.inputs
    result = _joined(data, assignment.piece(build, updates), assignment.cuts, build)
    return (
        result if result is None or assignment.fits else trimmed(result, data, assignment.cuts[0].axis, build)
    )


def _joined(data: Value, piece: Value, cuts: Sequence[Run], build: Builder) -> Value | None:
    if not cuts:
        return piece
    (axis, start, length), stop = cuts[0], cuts[0].start + cuts[0].length
    is_last = stop == (data.shape or ())[axis] or (stop == 0 and length != 0)
    inner = _sliced(data, axis, start, END if is_last else stop, build) if cuts[1:] else data
    parts = [
        *([] if start == 0 else [_sliced(data, axis, 0, start, build)]),
        inner and _joined(inner, piece, cuts[1:], build),
        *([] if is_last else [_after(data, cuts[0], build)]),
    ]
    found = [part for part in parts if part is not None]
    return build.concat(found, axis) if len(found) == len(parts) else None


def _after(data: Value, cut: Run, build: Builder) -> Value | None:
    """What follows `[1:-1]` takes two Slices, since on a short axis one would start inside the head."""
    size, stop = (data.shape or ())[cut.axis], cut.start + cut.length
    first = _as_number(cut.start, size)
    if first is not None and first >= 0 and _as_number(stop, size) is None:
        last = _end_giving(cut.length, first, size)
        if last is not None and last < 0:
            return build.slice(build.slice(data, [first], [END], [cut.axis]), [last], [END], [cut.axis])
    return _sliced(data, cut.axis, stop, END, build)


def trimmed(joined: Value, data: Value, axis: int, build: Builder) -> Value | None:
    """Cut an empty tensor that a piece beyond the end made too long back to the length of the data."""
    if build.opset < 10:
        return None
    end = build.slice(build.op("Shape", data), [axis], [axis + 1], [0])
    return build.op("Slice", joined, [0], end, [axis])


def _sliced(data: Value, axis: int, start: Dim, stop: Dim, build: Builder) -> Value | None:
    size = (data.shape or ())[axis]
    first, last = _as_number(start, size), _as_number(stop, size)
    if first is not None and last is not None:
        return build.slice(data, [first], [last], [axis])
    pairs = (start, first), (stop, last)
    bounds = [stage_dims(build, (dim if number is None else number,), build.root) for dim, number in pairs]
    return None if None in bounds or build.opset < 10 else build.op("Slice", data, *bounds, [axis])


def _as_number(position: Dim, size: Dim) -> int | None:
    """Return the bound that a Slice would clamp to this position, as it does 2 to `min(2, size)`."""
    return position if isinstance(position, int) else _end_giving(position, 0, size)


def _end_giving(length: Dim, start: int, size: Dim) -> int | None:
    """Find the end with which a Slice has this length, among the numbers that the length is made of."""
    for end in sorted({sign * number for number in _numbers_in(length) for sign in (1, -1)}):
        if (span := cut_span(Cut(0, start, end, 1), size)) is not None and span[1] == length:
            return end
    return None


def _numbers_in(dim: Dim) -> set[int]:
    terms = terms_of(dim)
    operands = [operand for monomial in terms for atom in monomial for operand in atom.operands]
    return {terms.get((), 0)}.union(*map(_numbers_in, operands))
