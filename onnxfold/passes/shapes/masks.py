"""Where and Range in place of NonZero, whose result has a size that only a run shows."""

from __future__ import annotations

from onnxfold.ir import Node, Shape, Value, dtypes
from onnxfold.ops.accessors import is_filled_with_nonzero, permutation
from onnxfold.ops.traits import ELEMENTWISE, RESHAPES
from onnxfold.passes.common.users import shows_sign_of_zero
from onnxfold.passes.shapes.definitions import INDEXING
from onnxfold.passes.shapes.recipes import Planner, doomed_with
from onnxfold.passes.shapes.spreads import fill_of
from onnxfold.rewrite import Builder, Outcome

_MAX_VISITS = 32


@INDEXING.rule("NonZero", keeps_bits=True)
def nonzero_of_ones_to_range(node: Node, build: Builder) -> Outcome:
    """The NonZero of a line of ones, which is how old exports count, becomes a Range."""
    ones = node.inputs[0]
    if not ones.shape or ones.rank != 1 or not is_filled_with_nonzero(ones) or not build.has("Range"):
        return None
    planner = Planner(build, node, doomed_with([node]), ())
    if (recipe := planner.plan(ones.shape, 0)) is not None:
        count = planner.stage(recipe)
    elif (fill := ones.made_by("ConstantOfShape")) is not None:
        count = build.squeeze(fill.inputs[0], [0])
    else:
        return None
    return build.unsqueeze(build.op("Range", build.const(0), count, build.const(1)), [0])


@INDEXING.rule("ScatterND", exact=True)
def masked_scatter_to_where(node: Node, build: Builder) -> Outcome:
    """`x[mask] = c` and `x[mask] = f(y[mask])` become a Where."""
    data, indices, updates = node.inputs
    mask = _mask_of(indices)
    if mask is None or not mask.shape or data.shape is None or node.attr("reduction", "none") != "none":
        return None
    # A smaller mask would be valid, and cover only a corner.
    if mask.shape != data.shape[: len(mask.shape)] or mask.dtype == dtypes.STRING or not build.has("Where"):
        return None
    values = _Unmasker(mask, data.shape, build).everywhere(updates)
    if values is None or shows_sign_of_zero(node.output):  # Kernels of Where do not all keep it.
        return None
    chosen = build.unsqueeze(build.cast(mask, dtypes.BOOL), range(len(mask.shape), len(data.shape)))
    result = build.op("Where", chosen, values, data)
    return result if len(build.staged) <= len(doomed_with([node])) else None


def _mask_of(indices: Value) -> Value | None:
    transpose = indices.made_by("Transpose")
    nonzero = (
        transpose.inputs[0].made_by("NonZero") if transpose and permutation(transpose) == [1, 0] else None
    )
    return None if nonzero is None else nonzero.inputs[0]


class _Unmasker:
    """Turns a list of values, one row for each position in the mask, into a tensor that has all positions."""

    def __init__(self, mask: Value, shape: Shape, build: Builder) -> None:
        self._mask, self._shape, self._build = mask, shape, build
        self._row_rank = len(shape) - (mask.rank or 0)
        self._visits = 0

    def everywhere(self, rows: Value) -> Value | None:
        build = self._build
        self._visits += 1
        if rows.shape is None or self._visits > _MAX_VISITS:
            return None
        if len(rows.shape) <= self._row_rank or rows.shape == (1,) * (self._row_rank + 1):
            return rows  # The same for every row.
        if (fill := fill_of(rows)) is not None:
            return build.const(fill)
        node = rows.producer
        if node is None or node.frozen or len(rows.shape) > self._row_rank + 1:
            return None
        source = node.inputs[0] if node.inputs else rows
        if node.op == "GatherND":
            is_alike = _mask_of(node.inputs[1]) is self._mask and source.shape == self._shape
            return source if is_alike and not node.attr("batch_dims") else None
        if node.op == "Expand" or (node.op in RESHAPES and source.rank == rows.rank == 1):
            return self.everywhere(source)
        if node.op in RESHAPES:
            return self._lone_element(source)
        # The elements outside the mask are computed too, which must not stop the run.
        divides = node.op in ("Div", "Mod", "Pow") and rows.dtype not in dtypes.FLOATS
        parses = node.op == "Cast" and source.dtype in (dtypes.STRING, dtypes.UNKNOWN)
        if node.op not in ELEMENTWISE or divides or parses:
            return None
        operands = [self.everywhere(value) if value.name else value for value in node.inputs]
        return None if None in operands else build.like(node, *operands)

    @staticmethod
    def _lone_element(value: Value) -> Value | None:
        expand = value.made_by("Expand")
        return expand.inputs[0] if expand is not None and expand.inputs[0].shape in ((), (1,)) else None
