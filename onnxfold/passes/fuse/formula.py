"""Read elementwise arithmetic as a polynomial, so that a match does not depend on its spelling."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from onnxfold.ir import Node, Value, dtypes

T = TypeVar("T")
Monomial: TypeAlias = tuple[tuple[str, int], ...]  # Symbols in order, each with its exponent.

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal")
MAX_OFFSET = 64  # Beside a larger constant, a value loses digits that a fused operator would keep.
SAME = 1e-12  # A tolerance for the float64 arithmetic on coefficients alone.
_MAX_DEPTH = 16
_MAX_TERMS = 8
_MAX_DERIVED = 12
_MAX_COEFFICIENTS = 1 << 16


class Formula:
    """A sum of monomials. A coefficient is a float, or a float64 array that broadcasts.

    Terms that cancel stay, with coefficient 0: `x - x` is not 0 where x is infinite.
    """

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, Any]) -> None:
        self.terms = terms

    def __add__(self, other: Formula | float) -> Formula:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0.0) + factor
        return Formula(terms)

    def __sub__(self, other: Formula | float) -> Formula:
        return self + other * -1.0

    def __mul__(self, other: Formula | float) -> Formula:
        terms: dict[Monomial, Any] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = _times(left, right)
                terms[monomial] = terms.get(monomial, 0.0) + a * b
        return Formula(terms)

    def inverse(self) -> Formula | None:
        if len(self.terms) != 1:
            return None
        ((monomial, factor),) = self.terms.items()
        inverted = tuple((name, -power) for name, power in monomial)
        return Formula({inverted: 1 / factor}) if np.all(factor) else None

    @property
    def constant(self) -> Any:
        return self.terms.get((), 0.0)

    @property
    def varying(self) -> Formula:
        """The formula without its constant term."""
        return Formula({monomial: factor for monomial, factor in self.terms.items() if monomial})

    def coefficient(self, term: Formula) -> Any:
        return self.terms.get(next(iter(term.terms)))

    def ratio(self, other: Formula, tolerance: float) -> Any:
        """Return the finite, non-zero `k` for which this is `k * other`; None if there is none."""
        if self.terms.keys() != other.terms.keys() or not all(other.terms.values()):
            return None
        first, *rest = [self.terms[monomial] / factor for monomial, factor in other.terms.items()]
        if all(isinstance(k, float) for k in (first, *rest)):
            is_usable = first != 0 and math.isfinite(first)
            return first if is_usable and all(is_close(k, first, tolerance) for k in rest) else None
        agree = all(np.shape(k) == np.shape(first) and is_close(k, first, tolerance) for k in rest)
        return first if agree and np.any(first) and np.isfinite(first).all() else None


def symbol(name: str) -> Formula:
    return Formula({((name, 1),): 1.0})


X = symbol("x")
GATE = symbol("gate")  # The result of the one node that is not arithmetic, such as Erf or Sqrt.


def _terms(operand: Formula | float) -> Mapping[Monomial, Any]:
    return operand.terms if isinstance(operand, Formula) else {(): operand} if operand else {}


def _times(left: Monomial, right: Monomial) -> Monomial:
    if not (left and right):
        return left or right
    powers = dict(left)
    for name, power in right:
        powers[name] = powers.get(name, 0) + power
    return tuple(sorted(powers.items()))


def tolerance_of(value: Value) -> float:
    """Return how far a factor inside a smooth function may be off: people type 1.41421.

    An end, an offset or a gain gets no such room, since 0.99999 is not 1 on purpose.
    """
    return 1.5e-3 if value.dtype == dtypes.FLOAT16 else 2.5e-5


def rounded(number: float, like: Value) -> float:
    """Return the nearest number of the value's type."""
    with np.errstate(over="ignore"):
        return float(np.asarray(number).astype(dtypes.to_numpy(like.dtype)))


def is_close(value: Any, wanted: Any, tolerance: float) -> bool:
    if isinstance(value, float):
        return bool(abs(value - wanted) <= tolerance * abs(wanted))
    return value is not None and bool(np.all(abs(value - wanted) <= tolerance * abs(wanted)))


def scalar_beside(constant: Value, x: Value) -> float | None:
    """Return a one-element constant's number, unless broadcasting with it could raise x's rank."""
    tensor = constant.const
    if tensor is None or tensor.size != 1 or len(tensor.shape) > (x.rank or 0):
        return None
    return float(constant.scalar)


class Reader:
    """Expands values into formulas over the `known` ones. With `arrays`, constants need not be scalars."""

    through: tuple[str, ...] = ARITHMETIC

    def __init__(self, x: Value, known: Mapping[Value, Formula] | None = None, arrays: bool = False) -> None:
        self.x = x
        self.known: dict[Value, Formula | None] = {x: X, **(known or {})}
        self.arrays = arrays
        self._depth = 0

    def read(self, value: Value) -> Formula | None:
        if value in self.known:
            return self.known[value]
        node = value.producer
        if node is None or node.frozen or self._depth >= _MAX_DEPTH:
            return None
        self._depth += 1
        with np.errstate(all="ignore"):
            formula = self._arithmetic(node) if node.op in ARITHMETIC else self.other(node)
        self._depth -= 1
        self.known[value] = formula if formula is not None and len(formula.terms) <= _MAX_TERMS else None
        return self.known[value]

    def other(self, node: Node) -> Formula | None:
        """Read a node that is not arithmetic."""
        return None

    def _arithmetic(self, node: Node) -> Formula | None:
        variables = [value for value in node.inputs if value.const is None]
        if not variables or variables[0].rank != variables[-1].rank:
            return None
        left = self._operand(node.inputs[0], variables[0])
        if left is None or len(node.inputs) == 1:
            return left and (left * -1.0 if node.op == "Neg" else left.inverse())
        if node.op == "Pow":
            power = scalar_beside(node.inputs[1], variables[0])
            return left * left if power == 2 else left * left * left if power == 3 else None
        right = self._operand(node.inputs[1], variables[0])
        if right is not None and node.op == "Div":
            right = right.inverse()
        if right is None:
            return None
        if node.op in ("Add", "Sub"):
            if () in left.terms and () in right.terms and _is_far_off(left.constant, right.constant):
                return None  # Adding a large number and taking it away again is a way to round.
            addends = [
                part for part in (left, right * (1.0 if node.op == "Add" else -1.0)) if not _is_zero(part)
            ]
            return sum(addends, Formula({}))
        return left * right

    def _operand(self, value: Value, variable: Value) -> Formula | None:
        tensor = value.const
        if tensor is None:
            return self.read(value)
        if (number := scalar_beside(value, variable)) is not None:
            return Formula({(): number})
        if not self.arrays or variable.rank != self.x.rank or len(tensor.shape) > (variable.rank or 0):
            return None
        return (
            Formula({(): tensor.numpy().astype(np.float64)}) if 0 < tensor.size <= _MAX_COEFFICIENTS else None
        )

    def derived(self, gate: Value) -> Iterator[tuple[Value, Formula]]:
        """Yield the nearest values that are computed from `gate` and can be read."""
        found = [gate]
        for value in found:
            for user, _ in value.uses if len(value.uses) <= _MAX_DERIVED else ():
                if len(found) > _MAX_DERIVED:
                    return
                if user.op not in self.through or user.graph is not gate.graph or user.output in found:
                    continue
                if (formula := self.read(user.output)) is not None:
                    found.append(user.output)
                    yield user.output, formula

    def find(self, gate: Value, match: Callable[[Formula], T | None]) -> list[tuple[Value, T]]:
        """Return the first derived value that matches, then each sole successor that still does."""
        chain: list[tuple[Value, T]] = []
        for value, formula in self.derived(gate):
            if chain and chain[-1][0].sole_user(*self.through) is not value.producer:
                continue
            if (found := match(formula)) is not None:
                chain.append((value, found))
        return chain


def _is_far_off(*offsets: Any) -> bool:
    return all(np.any(np.abs(offset) > MAX_OFFSET) for offset in offsets)


def _is_zero(formula: Formula) -> bool:
    return len(formula.terms) == 1 and isinstance(zero := formula.terms.get(()), float) and zero == 0


def sources(value: Value, through: tuple[str, ...] = ARITHMETIC, limit: int = 8) -> Iterator[Value]:
    """Yield a value and those up one path from it. Whatever it is a function of alone lies on every path."""
    for _ in range(limit):
        yield value
        node = value.made_by(*through)
        operand = next((item for item in node.inputs if item.const is None), None) if node else None
        if operand is None:
            return
        value = operand


def one_plus(value: Value, op: str) -> Value | None:
    """Return x, for a value that is `1 + op(x)`."""
    add = value.made_by("Add")
    for left, right in (add.inputs, add.inputs[::-1]) if add else ():
        if (inner := left.made_by(op)) and scalar_beside(right, left) == 1:
            return inner.inputs[0]
    return None


def softplus_input(value: Value) -> Value | None:
    """Return x, for a value that is `Softplus(x)` or `Log(1 + Exp(x))`."""
    node = value.made_by("Softplus", "Log", "Log1p")
    if node is None or node.op == "Softplus":
        return node.inputs[0] if node else None
    if node.op == "Log":
        return one_plus(node.inputs[0], "Exp")
    exp = node.inputs[0].made_by("Exp")
    return exp.inputs[0] if exp else None
