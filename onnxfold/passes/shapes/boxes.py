"""The part of a tensor that a grid of indices covers, where that is a box."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.infer.reshape_target import constant_target
from onnxfold.ir import Dim, Shape, Value
from onnxfold.passes.shapes.index_grids import Grid
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple


class Run(NamedTuple):
    """Neighbouring positions on one axis of the data."""

    axis: int
    start: Dim
    length: Dim


def runs_of(coordinates: Sequence[Grid], first_axis: int = 0) -> list[Run] | None:
    """Return the box that the coordinates walk through, if they visit each position once and in order."""
    runs, walked = [], []
    for axis, grid in enumerate(coordinates, first_axis):
        moving = [index for index, step in enumerate(grid.steps) if step != 0]
        if len(moving) > 1 or any(grid.steps[index] != 1 for index in moving):
            return None
        walked += moving
        runs.append(Run(axis, grid.start, grid.shape[moving[0]] if moving else 1))
    counting = [index for index, size in enumerate(coordinates[0].shape) if size != 1]
    return runs if walked == counting else None


def box_shape(runs: Sequence[Run], shape: Shape) -> Shape:
    lengths = {run.axis: run.length for run in runs}
    return tuple(lengths.get(axis, size) for axis, size in enumerate(shape))


def partial_runs(runs: Sequence[Run], shape: Shape) -> list[Run]:
    return [run for run in runs if (run.start, run.length) != (0, shape[run.axis])]


def differ_by_ones(first: Shape, second: Shape) -> bool:
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def with_ones(build: Builder, x: Value, had: Shape, wanted: Shape) -> tuple[Value, int]:
    """Go between shapes that differ only in axes of size 1; also count the nodes that it takes."""
    if had == wanted:
        return x, 0
    for longer, shorter, change in ((wanted, had, build.unsqueeze), (had, wanted, build.squeeze)):
        rest, extra = list(shorter), []
        for axis, size in enumerate(longer):
            if rest[:1] == [size]:
                del rest[0]
            else:
                extra.append(axis)
        if not rest:
            return change(x, extra), 1
    if x.shape == had and (target := constant_target(had, wanted)) is not None:
        return build.reshape(x, target), 1
    bare = build.squeeze(x, [axis for axis, size in enumerate(had) if size == 1])
    return build.unsqueeze(bare, [axis for axis, size in enumerate(wanted) if size == 1]), 2
