"""Read index tensors that are built from Range as what they are: evenly spaced positions."""

from __future__ import annotations

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.infer.shapes_indexing import cut_span, listed_cuts
from onnxfold.ir import Array, Dim, Node, Shape, Value, dtypes
from onnxfold.ir.dim import Poly
from onnxfold.ir.dim_bounds import bounds
from onnxfold.ops.accessors import is_filled_with_nonzero
from onnxfold.ops.traits import RESHAPES
from onnxfold.tuples import NamedTuple

_MAX_DEPTH = 10
_MAX_CONSTANT_SIZE = 2**20
_READABLE = (*RESHAPES, "Add", "Cast", "Expand", "Mul", "NonZero", "Range", "Slice", "Sub")


class Grid(NamedTuple):
    """Holds `start + sum(position * step)` at each position. An axis of size 1 has the step 0."""

    start: Dim
    steps: Shape
    shape: Shape

    def spread(self, shape: Shape) -> Grid | None:
        """Broadcast, unless an axis that counts might itself be stretched from size 1."""
        lead = len(shape) - len(self.shape)
        pairs = zip(self.steps, self.shape, shape[lead:], strict=True)
        if any(step != 0 and size != wanted for step, size, wanted in pairs):
            return None
        return Grid(self.start, (0,) * lead + self.steps, shape)

    def reshaped(self, shape: Shape) -> Grid | None:
        """Add or drop axes of size 1."""
        kept = [(size, step) for size, step in zip(self.shape, self.steps, strict=True) if size != 1]
        if [size for size, _ in kept] != [size for size in shape if size != 1]:
            return None
        steps = iter(kept)
        return Grid(self.start, tuple(0 if size == 1 else next(steps)[1] for size in shape), shape)

    def ends(self) -> tuple[float, float]:
        """Return bounds on the elements."""
        low, high = bounds(self.start)
        for step, size in zip(self.steps, self.shape, strict=True):
            reach = [end * max(bounds(size)[1] - 1, 0) for end in bounds(step) if end]
            low, high = low + min([0, *reach]), high + max([0, *reach])
        return low, high


def grid_of(value: Value, depth: int = _MAX_DEPTH) -> Grid | None:
    """Describe an integer tensor. Its elements equal the grid's wherever those fit the type."""
    shape = value.shape
    if shape is None or value.dtype not in (dtypes.INT64, dtypes.INT32):
        return None
    if value.const is not None:
        return _constant_grid(value.const.numpy()) if 0 < value.const.size <= _MAX_CONSTANT_SIZE else None
    if value.symbolic is not None and len(value.symbolic) == 1:
        return Grid(value.symbolic[0], (0,) * len(shape), shape)
    node = value.made_by(*_READABLE)
    if node is None or not depth:
        return None
    if node.op == "Range":
        start, step = known_elements(node.inputs[0]), known_elements(node.inputs[2])
        return Grid(start[0], (0,) if shape == (1,) else step, shape) if start and step else None
    if node.op == "NonZero":
        counts = node.inputs[0].rank == 1 and is_filled_with_nonzero(node.inputs[0])
        return Grid(0, (0, int(shape[1] != 1)), shape) if counts else None
    first = grid_of(node.inputs[0], depth - 1)
    if first is None:
        return None
    if node.op in RESHAPES:
        return first.reshaped(shape)
    if node.op == "Expand":
        return first.spread(shape)
    if node.op == "Slice":
        return _sliced(node, first, shape)
    if node.op == "Cast":
        return first if first.ends()[0] >= -(2**31) and first.ends()[1] < 2**31 else None
    # Halving the depth keeps the walk over two operands small.
    second = grid_of(node.inputs[1], depth - 1 if depth < 4 else depth // 2 + 1)
    return None if second is None else _combined(node.op, first.spread(shape), second.spread(shape))


def _sliced(node: Node, whole: Grid, shape: Shape) -> Grid | None:
    if (cuts := listed_cuts(node)) is None:
        return None
    start, steps = whole.start, list(whole.steps)
    for cut in cuts:
        span = cut_span(cut, whole.shape[cut.axis])
        if span is None:
            return None
        start = start + span[0] * steps[cut.axis]
        steps[cut.axis] = 0 if shape[cut.axis] == 1 else steps[cut.axis] * cut.step
    return Grid(start, tuple(steps), shape)


def _combined(op: str, left: Grid | None, right: Grid | None) -> Grid | None:
    if left is None or right is None:
        return None
    if op != "Mul":
        sign = 1 if op == "Add" else -1
        steps = tuple(a + sign * b for a, b in zip(left.steps, right.steps, strict=True))
        return Grid(left.start + sign * right.start, steps, left.shape)
    for grid, factor in ((left, right), (right, left)):
        if all(step == 0 for step in factor.steps):
            return Grid(
                grid.start * factor.start, tuple(step * factor.start for step in grid.steps), grid.shape
            )
    return None


def _constant_grid(array: Array) -> Grid | None:
    start, steps = int(array.flat[0]), []
    for axis, size in enumerate(array.shape):
        step = int(array.take(1, axis).flat[0]) - start if size > 1 else 0
        if abs(start) + abs(step) * size >= 2**31 or (size > 1 and (np.diff(array, axis=axis) != step).any()):
            return None
        steps.append(step)
    return Grid(start, tuple(steps), array.shape)


def coordinates_of(indices: Value) -> list[Grid] | None:
    """Describe the index tuples of a GatherND or ScatterND: one grid for each indexed axis."""
    shape = indices.shape
    if not shape or isinstance(shape[-1], Poly) or not 0 < shape[-1] <= _MAX_DEPTH:
        return None
    grids: list[Grid | None]
    if indices.const is not None and 0 < indices.const.size <= _MAX_CONSTANT_SIZE:
        array = indices.const.numpy()
        grids = [_constant_grid(array[..., axis]) for axis in range(shape[-1])]
    else:
        joined = indices.made_by("Concat")
        parts = joined.inputs if joined and joined.attr("axis") in (-1, len(shape) - 1) else [indices]
        if len(parts) != shape[-1]:
            return None
        grids = [(grid := grid_of(part)) and grid.reshaped(shape[:-1]) for part in parts]
    found = [grid for grid in grids if grid is not None]
    return found if len(found) == len(grids) else None
