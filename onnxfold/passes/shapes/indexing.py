"""Slices and constants in place of gathering and comparing at indices that Range built."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.ir import Dim, Node, Shape, Value, dtypes
from onnxfold.ir.dim import operands_of, product
from onnxfold.ir.dim_bounds import at_least, is_nonzero, probes_the_limit
from onnxfold.ops.traits import COMPARISONS, RESHAPES
from onnxfold.passes.shapes.boxes import Run, box_shape, differ_by_ones, partial_runs, runs_of, with_ones
from onnxfold.passes.shapes.definitions import INDEXING
from onnxfold.passes.shapes.index_grids import Grid, coordinates_of, grid_of
from onnxfold.passes.shapes.recipes import MAX_LENGTH, Planner, doomed_with
from onnxfold.rewrite import Builder, Outcome


def _is_inside(node: Node, runs: Sequence[Run], shape: Shape) -> bool:
    """An index beyond the axis is an error, unless a GatherND has another axis that is empty."""
    return all(
        at_least(run.start, 0)
        and (
            node.op == "Gather"
            or at_least(shape[run.axis], run.start + run.length)
            or (
                all(is_nonzero(size) for size in box_shape(runs, shape)[: run.axis])
                and all(is_nonzero(size) for size in box_shape(runs, shape)[run.axis + 1 :])
            )
        )
        for run in runs
    )


def _end(run: Run, size: Dim) -> Dim:
    """Return where a Slice ends, leaving it to clamp to the axis by itself."""
    end = run.start + run.length
    limits = [limit for limit in operands_of(end, "min") if limit != size]
    return limits[0] if len(limits) == 1 else end


def _slice_instead(node: Node, data: Value, runs: Sequence[Run], build: Builder) -> Value | None:
    shape, result = data.shape, node.output.shape
    if shape is None or result is None or build.opset < 10:
        return None
    if not differ_by_ones(box_shape(runs, shape), result):
        return None
    cut = partial_runs(runs, shape)
    doomed = doomed_with([node])
    planner = Planner(build, node, doomed, ())
    for bounds in ([run.start for run in cut], [_end(run, shape[run.axis]) for run in cut]):
        if (recipe := planner.plan(tuple(bounds), 1)) is None:
            return None
        planner.chosen.append(recipe)
    picked = (
        build.op("Slice", data, *map(planner.stage, planner.chosen), [r.axis for r in cut]) if cut else data
    )
    picked, reshapes = with_ones(build, picked, box_shape(runs, shape), result)
    saved = len(doomed) - (len(planner.parts([data, *planner.chosen])) + bool(cut) + reshapes)
    # A Slice is the quicker of the two, but hides its length where it might have been clamped.
    exact = all(at_least(shape[run.axis], run.start + run.length) for run in cut)
    return picked if saved > 0 or (saved == 0 and cut and (exact or _copies_singly(data, cut))) else None


def _copies_singly(data: Value, cut: Sequence[Run]) -> bool:
    """A Gather along the last axis of activations takes over ten times as long as a Slice.

    onnxruntime makes the Slice itself, but only until layers come to share one Range.
    """
    return data.dtype in dtypes.FLOATS and cut[-1].axis == len(data.shape or ()) - 1 > 0


@INDEXING.rule("Gather", "GatherND", keeps_bits=True)
def gather_range_to_slice(node: Node, build: Builder) -> Outcome:
    """Gathering at consecutive indices becomes a Slice, or nothing if they cover the axis."""
    data, indices = node.inputs
    if data.shape is None or node.output.symbolic is not None or node.attributes.get("batch_dims"):
        return None
    if node.op == "GatherND":
        axis, coordinates = 0, coordinates_of(indices)
    elif indices.rank == 0 or not -len(data.shape) <= node.attr("axis") < len(data.shape):
        return None
    else:
        axis = node.attr("axis") % len(data.shape)
        if indices.const is not None and indices.const.size != data.shape[axis]:
            return None
        coordinates = None if (grid := grid_of(indices)) is None else [grid]
    runs = runs_of(coordinates, axis) if coordinates and axis + len(coordinates) <= len(data.shape) else None
    return _slice_instead(node, data, runs, build) if runs and _is_inside(node, runs, data.shape) else None


@INDEXING.rule("Gather", keeps_bits=True)
def gather_flattened_to_slice(node: Node, build: Builder) -> Outcome:
    """`x[rows, columns]` on two ranges, spelt as a Gather from the flattened matrix, becomes a Slice."""
    flat, indices = node.inputs
    flatten = flat.made_by(*RESHAPES)
    if flatten is None or node.attr("axis") != 0 or not flat.shape or product(flat.shape[1:]) != 1:
        return None
    data, grid = flatten.inputs[0], grid_of(indices)
    if grid is None or grid.start != 0 or data.shape is None or len(data.shape) != 2:
        return None
    height, width = data.shape
    axes = [(size, step) for size, step in zip(grid.shape, grid.steps, strict=True) if size != 1]
    if [step for _, step in axes] != [width, 1]:
        return None
    (rows, _), (columns, _) = axes
    runs = [Run(0, 0, rows), Run(1, 0, columns)]
    # Too many columns would wrap into the next row, and be out of range in the last.
    fits = at_least(width, columns) and (at_least(height, rows) or is_nonzero(columns))
    return _slice_instead(node, data, runs, build) if fits or (rows == height and is_nonzero(rows)) else None


@INDEXING.rule(*COMPARISONS, keeps_bits=True)
def fold_range_comparison(node: Node, build: Builder) -> Outcome:
    """A comparison that comes out the same for every index, as `positions >= 0` does, is a filled mask."""
    shape = node.output.shape
    if node.inputs[0].dtype != dtypes.INT64 or shape is None or len(shape) > MAX_LENGTH:
        return None
    left, right = map(grid_of, node.inputs)
    gap = None if left is None or right is None else _gap(left, right)
    if gap is None:
        return None
    verdict = _verdict(node.op, *gap)
    doomed = doomed_with([node])
    planner = Planner(build, node, doomed, ())
    if verdict is None or (recipe := planner.plan(shape, 1)) is None or not build.has("Expand"):
        return None
    return (
        build.op("Expand", build.const(verdict, dtypes.BOOL), planner.stage(recipe))
        if len(planner.parts([recipe])) < len(doomed) + 1
        else None
    )


def _gap(left: Grid, right: Grid) -> tuple[float, float] | None:
    """Return bounds on `left - right`, unless either may have wrapped around."""
    (left_low, left_high), (right_low, right_high) = left.ends(), right.ends()
    if not all(abs(end) < 2**63 for end in (left_low, left_high, right_low, right_high)):
        return None
    if probes_the_limit((left.start, right.start, *left.shape, *right.shape)):
        return None
    return left_low - right_high, left_high - right_low


def _verdict(op: str, low: float, high: float) -> bool | None:
    if op == "Equal":
        return True if low == high == 0 else False if low > 0 or high < 0 else None
    if op.startswith("Less"):
        low, high = -high, -low
    least = 0 if op.endswith("OrEqual") else 1
    return True if low >= least else False if high < least else None
