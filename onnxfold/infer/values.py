"""Symbolic values: what the operators of shape arithmetic do to lists of dims.

A function here runs only when its node's output is a small integer or boolean tensor of static shape.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxfold.infer.elements import elements_of, listed_numbers
from onnxfold.infer.registry import Partial, UnknownError, elements_rule, number, shape_of
from onnxfold.infer.shapes_indexing import cut_span, slice_cuts
from onnxfold.ir import Array, Dim, Node, Value, dtypes
from onnxfold.ir.dim import Poly, product
from onnxfold.ir.dim_bounds import at_least, differ, is_nonzero, probes_the_limit
from onnxfold.ir.dim_math import exact_div, floor_div, maximum, minimum
from onnxfold.ops.traits import RESHAPES


def _static(value: Value) -> tuple[int, ...]:
    return tuple(map(number, shape_of(value)))


def _grid(value: Value) -> Array:
    found = elements_of(value)
    return np.fromiter(found, object, len(found)).reshape(_static(value))


def _flat(array: Array) -> list[Dim]:
    return list(np.asarray(array, object).flat)


def _spread(value: Value, node: Node) -> tuple[Dim, ...]:
    """Return an input's elements, broadcast to the output."""
    found = elements_of(value)
    if value.shape == node.output.shape:
        return found
    return tuple(_flat(np.broadcast_to(_grid(value), _static(node.output))))


@elements_rule("Shape")
def shape(node: Node) -> Partial:
    return shape_of(node.inputs[0])[node.attr("start") : node.attr("end")]


@elements_rule("Size")
def size(node: Node) -> Partial:
    return [product(shape_of(node.inputs[0]))]


@elements_rule(RESHAPES | {"Identity"})
def same_elements(node: Node) -> Partial:
    return elements_of(node.inputs[0])


@elements_rule("Cast CastLike")
def cast(node: Node) -> Partial:
    found = elements_of(node.inputs[0])
    if node.output.dtype != dtypes.BOOL or node.inputs[0].dtype == dtypes.BOOL:
        return found
    return [1 if is_nonzero(dim) else 0 if dim == 0 else None for dim in found]


@elements_rule("Concat")
def concat(node: Node) -> Partial:
    if node.output.rank == 1:
        return [dim for value in node.inputs for dim in elements_of(value)]
    return _flat(np.concatenate([_grid(value) for value in node.inputs], node.attr("axis")))


@elements_rule("Gather")
def gather(node: Node) -> Partial:
    data, indices = node.inputs[0], [number(index) for index in elements_of(node.inputs[1])]
    if data.rank == 1:
        found = elements_of(data)
        return [found[index] for index in indices]
    return _flat(np.take(_grid(data), indices, node.attr("axis")))


@elements_rule("Slice")
def slice_elements(node: Node) -> Partial:
    grid = _grid(node.inputs[0])
    for cut in slice_cuts(node):
        first, count = map(number, cut_span(cut, grid.shape[cut.axis]) or (None, None))
        grid = np.take(grid, [first + index * number(cut.step) for index in range(count)], cut.axis)
    return _flat(grid)


def split_elements(node: Node) -> list[Partial]:
    axis = node.attr("axis")
    ends = np.cumsum([_static(value)[axis] for value in node.outputs])
    return [_flat(piece) for piece in np.split(_grid(node.inputs[0]), ends[:-1], axis)]


@elements_rule("Transpose")
def transpose(node: Node) -> Partial:
    return _flat(_grid(node.inputs[0]).transpose(node.attr("perm")))


@elements_rule("Expand")
def expand(node: Node) -> Partial:
    return _spread(node.inputs[0], node)


@elements_rule("Tile")
def tile(node: Node) -> Partial:
    return _flat(np.tile(_grid(node.inputs[0]), listed_numbers(node, "repeats", 1)))


@elements_rule("ConstantOfShape")
def constant_of_shape(node: Node) -> Partial:
    return [int(node.attr("value").numpy().item())] * number(product(_static(node.output)))


@elements_rule("Range")
def range_elements(node: Node) -> Partial:
    (start,), _, (step,) = map(elements_of, node.inputs)
    return [start + step * index for index in range(_static(node.output)[0])]


@elements_rule("ScatterND ScatterElements")
def scatter(node: Node) -> Partial:
    if node.output.rank != 1 or node.attr("reduction", "none") != "none":
        return None
    result = list(elements_of(node.inputs[0]))
    indices = [range(len(result))[number(index)] for index in elements_of(node.inputs[1])]
    for index, update in zip(indices, elements_of(node.inputs[2]), strict=True):
        result[index] = update
    return result if len(set(indices)) == len(indices) else None


def _divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """Divide as Div does, rounding towards zero."""
    if (quotient := exact_div(dividend, divisor)) is not None:
        return quotient if is_nonzero(divisor) else None
    if not at_least(divisor, 1):
        return None
    if at_least(dividend, 0):
        return floor_div(dividend, divisor)
    return -floor_div(-dividend, divisor) if at_least(0, dividend) else None


def _power(base: Dim, exponent: Dim) -> Dim | None:
    # onnxruntime goes through doubles for other exponents.
    return product([base] * exponent) if not isinstance(exponent, Poly) and exponent in (2, 3) else None


def _is_at_least(left: Dim, right: Dim) -> Dim | None:
    return 1 if at_least(left, right) else 0 if at_least(right - 1, left) else None


def _is_equal(left: Dim, right: Dim) -> Dim | None:
    return 1 if left == right else 0 if differ(left, right) else None


def _choose(condition: Dim, chosen: Dim, other: Dim) -> Dim | None:
    return chosen if condition == 1 or chosen == other else other if condition == 0 else None


_ELEMENTWISE: dict[str, Callable[..., Dim | None]] = {
    "Abs": lambda dim: maximum(dim, -dim),
    "Add": operator.add,
    "And": minimum,
    "Div": _divide,
    "Equal": _is_equal,
    "Greater": lambda left, right: _is_at_least(left, right + 1),
    "GreaterOrEqual": _is_at_least,
    "Less": lambda left, right: _is_at_least(right, left + 1),
    "LessOrEqual": lambda left, right: _is_at_least(right, left),
    "Max": lambda *dims: reduce(maximum, dims),
    "Min": lambda *dims: reduce(minimum, dims),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda flag: 1 - flag,
    "Or": maximum,
    "Pow": _power,
    "Sub": operator.sub,
    "Where": _choose,
    "Xor": lambda left, right: (
        left + right - 2 * left * right if 0 in (left, right) or 1 in (left, right) else None
    ),
}
_MAX_OPERANDS = 8


@elements_rule(_ELEMENTWISE)
def elementwise(node: Node) -> Partial:
    if len(node.inputs) > _MAX_OPERANDS:
        raise UnknownError
    operands = zip(*[_spread(value, node) for value in node.inputs], strict=True)
    function = _ELEMENTWISE[node.op]
    return [None if probes_the_limit(dims) else function(*dims) for dims in operands]


@elements_rule("Mod")
def modulo(node: Node) -> Partial:
    truncates = node.attr("fmod")  # onnxruntime then goes through doubles, which hold 53 bits.
    return [
        dividend - divisor * floor_div(dividend, divisor)
        if at_least(divisor, 1)
        and not probes_the_limit((dividend, divisor))
        and (not truncates or (at_least(dividend, 0) and at_least(2**53, dividend)))
        else None
        for dividend, divisor in zip(*[_spread(value, node) for value in node.inputs], strict=True)
    ]


@elements_rule("Clip")
def clip(node: Node) -> Partial:
    found = elements_of(node.inputs[0])
    for index, bound in ((1, maximum), (2, minimum)):
        if (limit := node.input(index)) is not None:
            if probes_the_limit((*found, *elements_of(limit))):
                return None
            found = tuple(bound(dim, elements_of(limit)[0]) for dim in found)
    return found


_REDUCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "ReduceMax": maximum,
    "ReduceMin": minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}


@elements_rule(_REDUCTIONS)
def reduce_all(node: Node) -> Partial:
    found = elements_of(node.inputs[0])
    if not 0 < len(found) <= _MAX_OPERANDS or product(_static(node.output)) != 1 or probes_the_limit(found):
        return None
    return [reduce(_REDUCTIONS[node.op], found)]
