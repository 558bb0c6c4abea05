"""Concat in place of the scatters that exporters write for `x[:, a:b] = u`."""

from __future__ import annotations

from collections.abc import Iterator

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import SCATTERS, SHAPE_READERS
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.pieces import drops_axis, piece_of
from onnxfold.passes.shapes.assignments import Assignment, assignment_of, stage_assignment
from onnxfold.passes.shapes.canvas import Canvas
from onnxfold.passes.shapes.definitions import INDEXING
from onnxfold.passes.shapes.recipes import doomed_with
from onnxfold.passes.shapes.spreads import fill_of
from onnxfold.rewrite import END, Builder, Outcome
from onnxfold.tuples import NamedTuple

# The Slices on either side of a piece are not counted: they become one Split, or merge with what they cut.
_FREE_SLICES = 2
_MAX_FREE_JOINS = 4
_NODES_TO_TRIM = 3


class _Step(NamedTuple):
    """An assignment to fixed positions on one axis."""

    assignment: Assignment
    axis: int
    start: int
    stop: int


class _Visited(set[Node]):
    """The scatters whose indices have been simplified."""

    outlives_facts = True


@INDEXING.rule(*sorted(SCATTERS), keeps_bits=True)
def scatter_range_to_concat(node: Node, build: Builder) -> Outcome:
    """Assignments to slices become one Concat of the updates and the rest, or a Pad."""
    build.context.state(_Visited).add(node)
    assignment = assignment_of(node)
    if assignment is None or node.output.symbolic is not None or (assignment.cuts and is_quantized(node)):
        return None
    steps = [step] if (step := _step_of(assignment)) else []
    if step and _is_continued(node, step.axis, build):
        return None  # The last one takes them all. One by one, each would list the pieces anew.
    while steps and (step := _step_before(steps[-1], build)):
        steps.append(step)
    if len(steps) > 1:
        return _join_steps(steps[::-1], build)
    result = (steps and _padded(steps[0], build)) or stage_assignment(assignment, build)
    added = len(build.staged) - _FREE_SLICES - (0 if assignment.fits else _NODES_TO_TRIM)
    # A change of shape may come on top of one cut: it merges with the one that the updates come from.
    return result if added - (len(assignment.cuts) == 1) <= _saved(node) else None


def _saved(scatter: Node) -> int:
    return 1 + len(doomed_with([], [scatter.inputs[1]]))


def _step_of(assignment: Assignment | None) -> _Step | None:
    if assignment is None or len(assignment.cuts) != 1:
        return None
    axis, start, length = assignment.cuts[0]
    if not (isinstance(start, int) and isinstance(length, int)) or start < 0 or not length:
        return None
    return _Step(assignment, axis, start, start + length)


def _step_along(node: Node, axis: int, build: Builder) -> _Step | None:
    step = None if node.frozen or node in build.context.kept else _step_of(assignment_of(node))
    return step if step is not None and step.axis == axis else None


def _step_before(step: _Step, build: Builder) -> _Step | None:
    node = step.assignment.node
    before = node.inputs[0].made_by(*SCATTERS)
    return _step_along(before, step.axis, build) if before and before.graph is node.graph else None


def _is_continued(node: Node, axis: int, build: Builder) -> bool:
    """Tell whether a later step follows, or may turn out to. Exporters put two Transposes between steps."""
    visited, kept = build.context.state(_Visited), build.context.kept
    for later in _scatters_into(node.output, 2):
        if later not in visited and later not in kept:
            return True
        if later.inputs[0] is node.output and not node.frozen and _step_along(later, axis, build):
            return True
    return False


def _scatters_into(value: Value, transposes: int) -> Iterator[Node]:
    for reader, index in value.uses:
        if index == 0 and reader.graph is value.graph:
            if reader.op in SCATTERS:
                yield reader
            elif reader.op == "Transpose" and transposes:
                yield from _scatters_into(reader.output, transposes - 1)


def _padded(step: _Step, build: Builder) -> Value | None:
    """Stage a Pad for one number that is assigned at either end."""
    data, _, updates = step.assignment.node.inputs
    shape, fill = data.shape or (), fill_of(updates)
    if fill is None or data.dtype != dtypes.FLOAT or not step.assignment.fits:
        return None
    if step.start and step.stop != shape[step.axis]:
        return None
    pads = [0] * (2 * len(shape))
    pads[step.axis + (len(shape) if step.start else 0)] = step.stop - step.start
    first, last = (0, step.start) if step.start else (step.stop, END)
    return build.pad(build.slice(data, [first], [last], [step.axis]), pads, fill.numpy().item())


def _join_steps(steps: list[_Step], build: Builder) -> dict[Value, Value] | None:
    """Replay the steps. What is read between them comes from the piece that holds it."""
    nodes = [step.assignment.node for step in steps]
    canvas, new = Canvas(nodes[0].inputs[0], steps[0].axis, build), dict[Value, Value]()
    for step, node, following in zip(steps, nodes, [*nodes[1:], None], strict=True):
        piece = step.assignment.piece(build, new.get(node.inputs[2], node.inputs[2]))
        canvas.write(step.start, step.stop, new.get(piece, piece), step.assignment.fits)
        readers = [reader for reader, index in node.output.uses if reader is not following or index]
        parts = {r: part for r in readers if following and (part := _read(r, node, step.axis, canvas, build))}
        if following is not None and len(parts) == len(readers):
            new.update((reader.output, part) for reader, part in parts.items())
        elif (whole := canvas.join()) is not None:
            new[node.output] = whole
        else:
            return None
    free = _FREE_SLICES * min(canvas.joins, _MAX_FREE_JOINS) + _NODES_TO_TRIM
    # Each step and each read may take one change of shape, which merges with that of its neighbour.
    added = sum(node.op not in ("Squeeze", "Unsqueeze") for node in build.staged)
    return new if added - free <= sum(map(_saved, nodes)) + len(new) - canvas.joins else None


def _read(reader: Node, scatter: Node, axis: int, canvas: Canvas, build: Builder) -> Value | None:
    """Stage what a reader takes from a scatter's result, if it needs no Concat."""
    if reader.graph is not scatter.graph or reader.frozen or reader in build.context.kept:
        return None
    if reader.op in SHAPE_READERS:
        return build.like(reader, canvas.base)
    cut = (
        piece_of(reader) if reader.op in ("Gather", "Slice") and reader.inputs[0] is scatter.output else None
    )
    if cut is None or cut.axis != axis or not (isinstance(cut.start, int) and isinstance(cut.stop, int)):
        return None
    if canvas.is_blank(cut.start, cut.stop):
        return build.like(reader, canvas.base, *reader.inputs[1:])
    part = canvas.read(cut.start, cut.stop)
    return build.squeeze(part, [axis]) if part is not None and drops_axis(reader) else part
