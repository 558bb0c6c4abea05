"""Shapes of operators that pick elements by index, or make indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxfold.infer.elements import elements, elements_of, listed, listed_numbers
from onnxfold.infer.registry import (
    CannotRunError,
    Constraints,
    Partial,
    UnknownError,
    axis_in,
    number,
    replaced,
    shape_of,
    shape_rule,
    shapes_rule,
)
from onnxfold.ir import Dim, Node, Value, dtypes
from onnxfold.ir.dim import MAX_SIZE, Poly, product, remembered
from onnxfold.ir.dim_bounds import at_least
from onnxfold.ir.dim_math import ceil_div, maximum, minimum
from onnxfold.ops.accessors import is_filled_with_nonzero
from onnxfold.tuples import NamedTuple

_INT32_MAX = 2**31 - 1


class Cut(NamedTuple):
    """What a Slice asks of one axis, which is counted from the front."""

    axis: int
    start: Dim
    end: Dim
    step: Dim


def slice_cuts(node: Node) -> list[Cut]:
    rank = len(shape_of(node.inputs[0]))
    starts, ends = listed(node, "starts", 1), listed(node, "ends", 2)
    axes = [axis_in(axis, rank) for axis in listed_numbers(node, "axes", 3) or range(len(starts))]
    if len(set(axes)) < len(axes):
        raise UnknownError
    steps = listed(node, "steps", 4) or [1] * len(starts)
    return [_opened(Cut(*cut), node.inputs[0]) for cut in zip(axes, starts, ends, steps, strict=True)]


def listed_cuts(node: Node) -> list[Cut] | None:
    """Like `slice_cuts`, for rules: None where the bounds are not known or not valid."""
    try:
        return slice_cuts(node)
    except (UnknownError, ValueError):
        return None


def _opened(cut: Cut, x: Value) -> Cut:
    """tf2onnx writes 10^9 for "the end". It is that where a longer axis would not fit into any memory."""
    if isinstance(cut.end, Poly) or isinstance(cut.step, Poly) or cut.step < 0 or cut.end < 10**9:
        return cut
    others = [size for axis, size in enumerate(shape_of(x)) if axis != cut.axis and isinstance(size, int)]
    width = max(dtypes.bits(x.dtype) // 8, 1) if x.dtype in dtypes.FLOATS | dtypes.INTEGERS else 1
    return cut._replace(end=2**63 - 1) if cut.end * math.prod(others) * width >= MAX_SIZE else cut


def _means_the_end(index: int) -> bool:
    """Tell whether an index is the extreme of its type, which is how exporters leave a bound open."""
    return abs(index) >= 2**62 or abs(index) in (_INT32_MAX, _INT32_MAX + 1)


def reaches_the_end(end: int) -> bool:
    """Tell whether a forward Slice that ends here takes all the rest of any axis."""
    return end >= MAX_SIZE or end == _INT32_MAX  # onnxruntime reads the latter so at any size.


def _position(index: Dim, size: Dim, least: int, greatest: Dim) -> Dim:
    """Count an index from the front, and clamp it."""
    if isinstance(size, Poly) and not isinstance(index, Poly) and _means_the_end(index):
        return greatest if index > 0 else least
    if index == size:
        return greatest
    if at_least(index, 0):
        return 0 if index == 0 and least == 0 else minimum(index, greatest)
    if at_least(-1, index):
        return maximum(index + size, least)
    is_negative = minimum(maximum(-index, 0), 1)
    return minimum(maximum(index + size * is_negative, least), greatest)


def cut_span(cut: Cut, size: Dim) -> tuple[Dim, Dim] | None:
    """Return the first index that a cut takes, and how many it takes."""
    if not isinstance(size, Poly):
        return _span(cut, size)
    proofs, key = remembered(size), ("span", *cut[1:])
    if key not in proofs:
        proofs[key] = _span(cut, size)
    return proofs[key]  # type: ignore[no-any-return]


def _span(cut: Cut, size: Dim) -> tuple[Dim, Dim] | None:
    step = cut.step
    if isinstance(step, Poly) or step == 0:
        return None
    if step > 0:
        start, end = _position(cut.start, size, 0, size), _position(cut.end, size, 0, size)
        # No size is negative, though its polynomial may not show that.
        return start, ceil_div(end if start == 0 else maximum(end - start, 0), step)
    if not at_least(_INT32_MAX - 1, cut.end):
        return None  # onnxruntime reads this as "to the front", against the specification.
    start, end = _position(cut.start, size, -1, size - 1), _position(cut.end, size, -1, size - 1)
    if not at_least(cut.start, -1):
        start = minimum(maximum(start, 0), size - 1)
    return start, ceil_div(maximum(start - end, 0), -step)


@shape_rule("Slice")
def slice_shape(node: Node, constraints: Constraints) -> Partial:
    shape = shape_of(node.inputs[0])
    result: list[Dim | None] = list(shape)
    try:
        cuts = slice_cuts(node)
    except CannotRunError:
        raise
    except UnknownError:
        return [None] * len(shape)
    for cut in cuts:
        if cut.step == 0:
            raise CannotRunError
        span = cut_span(cut, shape[cut.axis])
        result[cut.axis] = None if span is None else span[1]
    return result


@shape_rule("Gather")
def gather(node: Node, constraints: Constraints) -> Partial:
    data = shape_of(node.inputs[0])
    axis = axis_in(node.attr("axis"), len(data))
    return (*data[:axis], *shape_of(node.inputs[1]), *data[axis + 1 :])


@shape_rule("GatherElements")
def gather_elements(node: Node, constraints: Constraints) -> Partial:
    return node.inputs[1].shape


@shape_rule("GatherND")
def gather_nd(node: Node, constraints: Constraints) -> Partial:
    data, indices = shape_of(node.inputs[0]), shape_of(node.inputs[1])
    return (*indices[:-1], *data[node.attr("batch_dims", 0) + number(indices[-1]) :])


@shape_rule("NonZero")
def non_zero(node: Node, constraints: Constraints) -> Partial:
    x = node.inputs[0]
    count = product(x.shape) if x.shape and is_filled_with_nonzero(x) else None
    return [x.rank or None, count]  # Runtimes disagree about a scalar.


@shape_rule("Compress")
def compress(node: Node, constraints: Constraints) -> Partial:
    axis = node.attr("axis")
    return [None] if axis is None else replaced(shape_of(node.inputs[0]), axis, None)


@shapes_rule("Unique")
def unique(node: Node, constraints: Constraints) -> Sequence[Partial]:
    return [compress(node, constraints), [None], [None], [None]]


@shape_rule("NonMaxSuppression")
def non_max_suppression(node: Node, constraints: Constraints) -> Partial:
    return [None, 3]


@shape_rule("Range")
def range_shape(node: Node, constraints: Constraints) -> Partial:
    if any(elements(value) is None for value in node.inputs):
        return [None]
    (start,), (limit,), (step,) = map(elements_of, node.inputs)
    if step == 0:
        raise CannotRunError
    if isinstance(step, Poly):
        return [None]
    return [ceil_div(maximum(limit - start if step > 0 else start - limit, 0), abs(step))]
