"""The tables of shape and value functions, and what such a function works with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim import Poly, simpler
from onnxfold.ir.dim_bounds import lower_bound
from onnxfold.ir.dim_math import broadcast_shapes, exact_div, floor_div
from onnxfold.ops.traits import named

_MAX_CONSTRAINTS = 16

Partial: TypeAlias = Sequence[Dim | None] | None  # None stands for what is not known.


class UnknownError(Exception):
    """A function lacks a fact that it needs."""


class CannotRunError(UnknownError):
    """The inputs contradict the operator's specification, so no successful run reaches this node."""


class Constraints:
    """What an operator needs of its inputs' dims, and so what holds on every run in which it ran."""

    # Tuples of the class, since nearly all stay empty.
    equal: tuple[tuple[Dim, Dim], ...] = ()
    compatible: tuple[tuple[Dim, Dim], ...] = ()  # Equal, or one of them is 1.
    divisible: tuple[tuple[Dim, Dim], ...] = ()
    positive: tuple[Poly, ...] = ()
    presumed: tuple[Dim, ...] = ()  # Positive when equations are solved, and for nothing else.

    def __bool__(self) -> bool:
        return bool(self.equal or self.compatible or self.divisible or self.positive or self.presumed)

    def same(self, first: Dim, second: Dim) -> Dim:
        """Require that two dims are equal, and return the simpler."""
        if first == second:
            return first
        if not isinstance(first, Poly) and not isinstance(second, Poly):
            raise CannotRunError
        if len(self.equal) < _MAX_CONSTRAINTS:
            self.equal += ((first, second),)
        return simpler(first, second)

    def nonzero(self, size: Dim) -> None:
        if size == 0:
            raise CannotRunError
        if isinstance(size, Poly) and lower_bound(size) < 1:
            self.positive += (size,)

    def quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        """Require that a division leaves nothing over, and return its result."""
        if (exact := exact_div(dividend, divisor)) is not None:
            return exact
        self.divisible += ((dividend, divisor),)
        return floor_div(dividend, divisor)

    def broadcast(self, shapes: Sequence[Shape | None]) -> Shape | None:
        """Require that shapes broadcast, and return the result."""
        if len(shapes) == 2 and shapes[0] is not None and (shapes[1] == () or shapes[1] == shapes[0]):
            return shapes[0]
        result = broadcast_shapes(*shapes)
        if result is None and None not in shapes:
            raise CannotRunError
        for shape in shapes if result is not None and len(shapes) <= _MAX_CONSTRAINTS else ():
            if shape and result and shape != result[len(result) - len(shape) :]:
                pairs = zip(shape[::-1], result[::-1], strict=False)
                self.compatible += tuple([pair for pair in pairs if pair[0] != 1 and pair[0] != pair[1]])
        return result


ShapeFunction: TypeAlias = Callable[[Node, Constraints], Partial]
ShapesFunction: TypeAlias = Callable[[Node, Constraints], Sequence[Partial]]
ElementsFunction: TypeAlias = Callable[[Node], Partial]

FIRST_SHAPE: dict[str, ShapeFunction] = {}
ALL_SHAPES: dict[str, ShapesFunction] = {}
ELEMENTS: dict[str, ElementsFunction] = {}

_Function = TypeVar("_Function")


def _register(
    table: dict[str, _Function], ops: Iterable[str], domain: str
) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        table.update(dict.fromkeys(sorted(named(ops, domain) if isinstance(ops, str) else ops), function))
        return function

    return add


def shape_rule(ops: Iterable[str], domain: str = "") -> Callable[[ShapeFunction], ShapeFunction]:
    """Register the function that gives the first output's shape, for a trait or names in one string."""
    return _register(FIRST_SHAPE, ops, domain)


def shapes_rule(ops: Iterable[str], domain: str = "") -> Callable[[ShapesFunction], ShapesFunction]:
    """Register the function that gives the shapes of several outputs."""
    return _register(ALL_SHAPES, ops, domain)


def elements_rule(ops: Iterable[str]) -> Callable[[ElementsFunction], ElementsFunction]:
    """Register the function that gives the elements of a small integer or boolean output."""
    return _register(ELEMENTS, ops, "")


def shape_of(value: Value) -> Shape:
    if value.shape is None:
        raise UnknownError
    return value.shape


def require_rank(shape: Shape | None, rank: int) -> None:
    if shape is not None and len(shape) != rank:
        raise CannotRunError


def axis_in(axis: int, rank: int) -> int:
    """Count an axis from the front."""
    if not -rank <= axis < rank:
        raise CannotRunError if rank else UnknownError
    return axis % rank


def number(dim: Dim | None) -> int:
    if dim is None or isinstance(dim, Poly):
        raise UnknownError
    return dim


def replaced(shape: Shape, axis: int, size: Dim | None) -> list[Dim | None]:
    result: list[Dim | None] = list(shape)
    result[axis_in(axis, len(shape))] = size
    return result
