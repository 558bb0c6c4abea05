"""Solve the equations between dims that operators demand."""

from __future__ import annotations

from itertools import islice

from onnxfold.ir.dim import Atom, Dim, Poly, from_atom, from_terms, terms_of
from onnxfold.ir.dim_bounds import differ, lower_bound
from onnxfold.ir.dim_math import exact_div, floor_div, substitute

_MAX_WITNESSES = 16


def solve(zero: Dim) -> tuple[Atom, Dim] | None:
    """Solve `zero == 0` for the newest symbol that it can be solved for."""
    zero = _without_common_sizes(zero)
    if not isinstance(zero, Poly):
        return None
    for atom in sorted(zero.symbols, reverse=True):
        factor = zero.terms.get((atom,))
        rest = from_terms(zero.terms | {(atom,): 0})
        if factor is None or (isinstance(rest, Poly) and atom in rest.symbols):
            continue
        equal = exact_div(-rest, factor)
        # A size must not turn into something that no longer shows that it cannot be negative.
        if equal is not None and lower_bound(equal) >= min(atom.low, 0):
            return atom, equal
    return None


def solve_for_function(zero: Dim) -> tuple[Atom, Dim] | None:
    """Solve `zero == 0` for a function such as a broadcast. It is the newest atom, so the rest lack it."""
    zero = _without_common_sizes(zero)
    if not isinstance(zero, Poly):
        return None
    atom = max(atom for monomial in zero.terms for atom in monomial)
    if not atom.kind or [monomial for monomial in zero.terms if atom in monomial] != [(atom,)]:
        return None
    equal = exact_div(-from_terms(zero.terms | {(atom,): 0}), zero.terms[atom,])
    return None if equal is None or lower_bound(equal) < min(atom.low, 0) else (atom, equal)


def _without_common_sizes(zero: Dim) -> Dim:
    for atom in next(iter(terms_of(zero))):
        if (atom.low >= 1 or atom.presumed) and (reduced := exact_div(zero, from_atom(atom))) is not None:
            zero = reduced
    return zero


class Quotients:
    """The divisions that are known to leave nothing over, such as a Reshape's for its -1."""

    def __init__(self) -> None:
        self._operands: dict[Atom, tuple[Dim, Dim]] = {}

    def add(self, dividend: Dim, divisor: Dim) -> None:
        quotient = floor_div(dividend, divisor)
        if isinstance(quotient, Poly) and quotient.atom is not None and quotient.atom.kind == "div":
            self._operands[quotient.atom] = dividend, divisor

    def cleared(self, zero: Dim) -> Dim:
        """Multiply the equation `zero == 0` by the divisor of a quotient in it."""
        for monomial in terms_of(zero):
            for atom in monomial:
                if atom in self._operands:
                    dividend, divisor = self._operands[atom]
                    rest = from_terms({m: factor for m, factor in terms_of(zero).items() if atom not in m})
                    multiple = exact_div(zero - rest, from_atom(atom))
                    return zero if multiple is None else multiple * dividend + rest * divisor
        return zero

    def may_be_one(self, size: Dim) -> bool:
        """A quotient cannot be 1 if another would then be a fraction, as with 9 query and 3 key heads."""
        if not isinstance(size, Poly) or size.atom not in self._operands:
            return not differ(size, 1)
        solved = solve(self.cleared(size - 1))
        if solved is None:
            return True
        latest = list(islice(reversed(self._operands.values()), _MAX_WITNESSES))
        return not any(_is_fraction(*[substitute(dim, dict([solved])) for dim in pair]) for pair in latest)


def _is_fraction(dividend: Dim, divisor: Dim) -> bool:
    """Tell whether the ratio is a constant that is no integer."""
    scale = next(iter(terms_of(divisor).values()))
    scaled = exact_div(dividend * scale, divisor)
    return isinstance(scaled, int) and scaled % scale != 0
