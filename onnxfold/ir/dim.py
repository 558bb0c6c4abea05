"""Symbolic dims: canonical polynomials over atoms, so that `==` proves two dims equal."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from typing import TypeAlias

_atom_ids = count()


class Atom:
    """One unknown, non-negative size. `name` is for display and proves nothing."""

    __slots__ = ("id", "name")

    def __init__(self, name: str = "") -> None:
        self.id = next(_atom_ids)
        self.name = name

    def __repr__(self) -> str:
        return self.name or f"?{self.id}"


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A dim that is not constant. `a != b` means "not proved equal", never "different"."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Poly) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _dim(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.id))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _dim(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        return "+".join(
            "*".join(([] if factor == 1 and monomial else [str(factor)]) + [repr(a) for a in monomial])
            for monomial, factor in self.terms.items()
        )


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Poly) else {(): dim}


def _dim(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Poly(terms) if any(terms) else terms.get((), 0)


def symbol(name: str = "") -> Poly:
    """Return a size that equals no other."""
    return Poly({(Atom(name),): 1})


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result
