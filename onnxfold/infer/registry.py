"""The tables of shape and value functions, and what such a function works with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim import Poly, simpler

Partial: TypeAlias = Sequence[Dim | None] | None  # None stands for what is not known.


class UnknownError(Exception):
    """A function lacks a fact that it needs, or the node cannot run at all."""


class Demands:
    """What an operator needs of its inputs' dims, and so what holds on every run in which it ran."""

    __slots__ = ("equal", "positive")

    def __init__(self) -> None:
        self.equal: list[tuple[Dim, Dim]] = []
        self.positive: list[Poly] = []

    def same(self, first: Dim, second: Dim) -> Dim:
        """Demand that two dims are equal, and return the simpler."""
        if first == second:
            return first
        if not isinstance(first, Poly) and not isinstance(second, Poly):
            raise UnknownError
        self.equal.append((first, second))
        return simpler(first, second)

    def nonzero(self, size: Dim) -> None:
        if isinstance(size, Poly):
            self.positive.append(size)


ShapeFunction: TypeAlias = Callable[[Node, Demands], Partial]
ShapesFunction: TypeAlias = Callable[[Node, Demands], Sequence[Partial]]
ElementsFunction: TypeAlias = Callable[[Node], Partial]

FIRST_SHAPE: dict[str, ShapeFunction] = {}
ALL_SHAPES: dict[str, ShapesFunction] = {}
ELEMENTS: dict[str, ElementsFunction] = {}

_Function = TypeVar("_Function")


def _register(table: dict[str, _Function], ops: str, domain: str) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        table.update({f"{domain}::{op}" if domain else op: function for op in ops.split()})
        return function

    return add


def shape_rule(ops: str, domain: str = "") -> Callable[[ShapeFunction], ShapeFunction]:
    """Register the function that gives the first output's shape, for operators named in one string."""
    return _register(FIRST_SHAPE, ops, domain)


def shapes_rule(ops: str, domain: str = "") -> Callable[[ShapesFunction], ShapesFunction]:
    """Register the function that gives the shapes of several outputs."""
    return _register(ALL_SHAPES, ops, domain)


def elements_rule(ops: str) -> Callable[[ElementsFunction], ElementsFunction]:
    """Register the function that gives the elements of a small integer or boolean output."""
    return _register(ELEMENTS, ops, "")


def shape_of(value: Value) -> Shape:
    if value.shape is None:
        raise UnknownError
    return value.shape


def axis_in(axis: int, rank: int) -> int:
    """Count an axis from the front."""
    if not -rank <= axis < rank:
        raise UnknownError
    return axis % rank


def number(dim: Dim | None) -> int:
    if dim is None or isinstance(dim, Poly):
        raise UnknownError
    return dim


def replaced(shape: Shape, axis: int, size: Dim | None) -> list[Dim | None]:
    result: list[Dim | None] = list(shape)
    result[axis_in(axis, len(shape))] = size
    return result
