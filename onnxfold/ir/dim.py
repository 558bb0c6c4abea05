"""Symbolic dims: canonical polynomials over atoms, so that `==` proves two dims equal."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import count
from operator import attrgetter
from typing import Any, ClassVar, TypeAlias

# The one assumption: no tensor takes more bytes than this terabyte, or would without its axes of size 0.
MAX_SIZE = 2**40
# Inference forgets a dim that is heavier, which bounds the time and the depth of all work on dims.
MAX_WEIGHT = 40

_atom_ids = count()
_ID = attrgetter("id")


class Atom:
    """An integer between `low` and `high`: a free symbol, or the function `kind` of `operands`.

    `name` is for display and proves nothing. A bound may be infinite, and may tighten later.
    """

    __slots__ = (
        "derived", "high", "id", "kind", "known", "low", "name", "operands", "presumed", "symbols", "weight",
    )  # fmt: skip
    revision: ClassVar[int] = 0  # Rises when any bound tightens, after which a failed proof may succeed.

    def __init__(
        self, low: float, high: float, name: str = "", kind: str = "", operands: tuple[Dim, ...] = ()
    ) -> None:
        self.id = next(_atom_ids)
        self.low, self.high = low, high
        self.name = name
        self.kind = kind
        self.operands = operands
        self.symbols: frozenset[Atom] = symbols_of(operands) if kind else frozenset((self,))
        self.weight: int = 1 + sum(map(weight, operands))
        # The functions and polynomials in which this is the newest. Kept here, they go with the model.
        self.derived: dict[Any, Any] = {}
        # Whether it is 0 only on runs that the specification forbids and onnxruntime lets pass.
        self.presumed = False
        self.known: Dim | None = None  # What a function has been proved to equal on every run.

    def tighten(self, low: float, high: float) -> None:
        if low > self.low or high < self.high:
            self.low, self.high = max(self.low, low), min(self.high, high)
            Atom.revision += 1

    def settle(self, equal: Dim) -> None:
        """Record what this function equals on every run, so that it is not made again."""
        self.known = equal
        Atom.revision += 1

    def __lt__(self, other: Atom) -> bool:
        return self.id < other.id

    def __repr__(self) -> str:
        if self.kind:
            return f"{self.kind}({', '.join(map(repr, self.operands))})"
        return self.name or f"?{self.id}"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Poly:
    """A dim that is not constant. `a != b` means "not proved equal", never "different".

    Get one from `from_terms`: equal polynomials are one object, which makes comparing and hashing quick.
    """

    __slots__ = ("_products", "_sums", "atom", "proofs", "proofs_revision", "symbols", "terms", "weight")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        atoms = [atom for monomial in terms for atom in monomial]
        # The atom that this is, if it is no more than one.
        self.atom = atoms[0] if len(terms) == 1 and terms.get((atoms[0],)) == 1 else None
        self.symbols: frozenset[Atom] = atoms[0].symbols
        if len(atoms) > 1:
            self.symbols = self.symbols.union(*[atom.symbols for atom in atoms])
        self.weight: int = sum(atom.weight for atom in atoms) + (self.atom is None)
        self.weight += max(map(abs, terms.values())).bit_length() // 64 * MAX_WEIGHT
        # Every layer of a model asks the same few questions again.
        self._sums: dict[Dim, Dim] = {}
        self._products: dict[Dim, Dim] = {}
        self.proofs: dict[Any, Any] = {}
        self.proofs_revision = Atom.revision

    def __add__(self, other: Dim) -> Dim:
        found = self._sums.get(other)
        if found is None:
            terms = self.terms.copy()
            for monomial, factor in terms_of(other).items():
                terms[monomial] = terms.get(monomial, 0) + factor
            found = self._sums[other] = from_terms(terms)
        return found

    def __mul__(self, other: Dim) -> Dim:
        found = self._products.get(other)
        if found is None:
            found = self._products[other] = _multiply(self.terms, terms_of(other))
        return found

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    def __repr__(self) -> str:
        return "+".join(
            "*".join(([] if factor == 1 and monomial else [str(factor)]) + [repr(a) for a in monomial])
            for monomial, factor in self.terms.items()
        )


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Poly) else {(): dim}


def from_terms(terms: Terms) -> Dim:
    """The result may keep `terms`, so leave them unchanged."""
    if 0 in terms.values():
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return _shared(terms) if any(terms) else terms.get((), 0)


def from_atom(atom: Atom) -> Poly:
    found: Poly | None = atom.derived.get(atom)
    if found is None:
        found = atom.derived[atom] = _shared({(atom,): 1})
    return found


def _shared(terms: Terms) -> Poly:
    made = max([monomial[-1] for monomial in terms if monomial], key=_ID).derived
    key = frozenset(terms.items())
    found: Poly | None = made.get(key)
    if found is None:
        found = made[key] = Poly(terms)
    return found


def _multiply(first: Terms, second: Terms) -> Dim:
    if len(second) == 1 and () in second:
        return from_terms({monomial: factor * second[()] for monomial, factor in first.items()})
    if min(len(first), len(second)) > 1 and len(first) * len(second) > MAX_WEIGHT:
        return too_heavy()
    terms: Terms = {}
    for left, a in first.items():
        for right, b in second.items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + a * b
    return from_terms(terms)


def symbol(name: str = "", low: float = 0, high: float = MAX_SIZE) -> Poly:
    """Return an integer that equals no other: by default a size."""
    return from_atom(Atom(low, high, name))


def too_heavy() -> Poly:
    """Return a stand-in for a result that is not worth working out, which inference then forgets."""
    atom = Atom(-math.inf, math.inf)
    atom.weight = MAX_WEIGHT + 1
    return from_atom(atom)


def opaque(kind: str, operands: tuple[Dim, ...], low: float, high: float, ordered: bool = True) -> Dim:
    """Return the one atom that stands for a function of these operands, not all of them constant."""
    owner = max(symbols_of(operands))
    key = (kind, operands if ordered else frozenset(operands))
    atom: Atom | None = owner.derived.get(key)
    if atom is None:
        atom = owner.derived[key] = Atom(low, high, kind=kind, operands=operands)
    atom.tighten(low, high)
    return from_atom(atom) if atom.known is None else atom.known


def remembered(dim: Poly) -> dict[Any, Any]:
    """Return the store for what has been worked out about a dim under today's bounds."""
    if dim.proofs_revision != Atom.revision:
        dim.proofs, dim.proofs_revision = {}, Atom.revision
    return dim.proofs


def operands_of(dim: Dim, kind: str) -> tuple[Dim, ...]:
    """Return the operands of a dim that is one atom of this kind; else nothing."""
    atom = dim.atom if isinstance(dim, Poly) else None
    return atom.operands if atom is not None and atom.kind == kind else ()


def symbols_of(dims: Iterable[Dim]) -> frozenset[Atom]:
    return frozenset().union(*[dim.symbols for dim in dims if isinstance(dim, Poly)])


def weight(dim: Dim) -> int:
    return dim.weight if isinstance(dim, Poly) else 0


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    factor = 1
    for dim in dims:
        if isinstance(dim, Poly):
            result = dim * result
        else:
            factor *= dim
    return result * factor


def total(dims: Iterable[Dim]) -> Dim:
    terms: Terms = {}
    for dim in dims:
        for monomial, factor in terms_of(dim).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return from_terms(terms)


def simpler(first: Dim, second: Dim) -> Dim:
    """Of two dims that are equal, return the one that says more: a number, else the older symbols."""
    if not isinstance(first, Poly):
        return first
    if not isinstance(second, Poly):
        return second
    if first == second:
        return first
    ranks = [(max(dim.symbols).id, len(dim.symbols), dim.weight) for dim in (first, second)]
    return second if ranks[1] < ranks[0] else first
