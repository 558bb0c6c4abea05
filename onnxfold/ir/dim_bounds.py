"""What can be proved about the order of dims. False always means "not proved"."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from onnxfold.ir.dim import (
    MAX_SIZE,
    Atom,
    Dim,
    Monomial,
    Poly,
    from_atom,
    from_terms,
    product,
    remembered,
    weight,
)

_SAMPLE_STEP = 1000
_PROOF_DEPTH = 3
_MAX_DEEP_WEIGHT = 14  # A proof branches at each atom, so a heavier dim gets one step only.


def bounds(dim: Dim) -> tuple[float, float]:
    """Return the least and the greatest value that a dim can have, or wider."""
    if not isinstance(dim, Poly):
        return dim, dim
    if dim.atom is not None:
        return dim.atom.low, dim.atom.high
    proofs = remembered(dim)
    found: tuple[float, float] | None = proofs.get("bounds")
    if found is None:
        low: float = 0
        high: float = 0
        for monomial, factor in dim.terms.items():
            least, most = _term_bounds(monomial, factor)
            low, high = low + least, high + most
        found = proofs["bounds"] = low, high
    return found


def _term_bounds(monomial: Monomial, factor: int) -> tuple[float, float]:
    low: float = factor
    high: float = factor
    for atom in monomial:
        if atom.low == -math.inf or atom.high == math.inf or max(high, -low) > 2**512:
            return -math.inf, math.inf
        if low >= 0 and atom.low >= 0:
            low, high = low * atom.low, high * atom.high
        else:
            ends = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
            low, high = min(ends), max(ends)
    return low, high


def lower_bound(dim: Dim) -> float:
    return bounds(dim)[0]


def upper_bound(dim: Dim) -> float:
    return bounds(dim)[1]


def probes_the_limit(dims: Sequence[Dim]) -> bool:
    """Tell whether a dynamic dim meets a number so large that only the assumed limit on sizes orders them."""
    huge = any(not isinstance(dim, Poly) and MAX_SIZE <= abs(dim) < 2**62 for dim in dims)
    return huge and any(isinstance(dim, Poly) for dim in dims)


def at_least(dim: Dim, other: Dim) -> bool:
    """Tell whether `dim >= other` on every run."""
    if isinstance(dim, Poly) or isinstance(other, Poly):
        if dim is other or bounds(dim)[0] >= bounds(other)[1]:
            return True
        if _is_less_somewhere(dim, other):
            return False
        gap = dim - other
        return _is_nonnegative(gap, _PROOF_DEPTH if weight(gap) <= _MAX_DEEP_WEIGHT else 1)
    return dim >= other


def _is_less_somewhere(dim: Dim, other: Dim) -> bool:
    """Look for a counterexample, which is much cheaper than a proof that fails."""
    return any(map(operator.lt, _samples(dim), _samples(other)))


def _samples(dim: Dim) -> Sequence[int]:
    """Return a dim's values with all symbols least, and with all larger. Nothing, if those are not known."""
    if not isinstance(dim, Poly):
        return dim, dim
    proofs = remembered(dim)
    found: Sequence[int] | None = proofs.get("samples")
    if found is None:
        found = proofs["samples"] = _sum_of_samples(dim)
    return found


def _sum_of_samples(dim: Poly) -> Sequence[int]:
    least = larger = 0
    for monomial, factor in dim.terms.items():
        first = second = factor
        for atom in monomial:
            if not (samples := _atom_samples(atom) if atom is dim.atom else _samples(from_atom(atom))):
                return ()
            first, second = first * samples[0], second * samples[1]
        least, larger = least + first, larger + second
    return least, larger


def _atom_samples(atom: Atom) -> Sequence[int]:
    if not atom.kind and atom.low > -math.inf:
        found = [int(atom.low), int(min(atom.low + _SAMPLE_STEP, atom.high))]
    elif atom.kind in ("min", "max"):
        pick = min if atom.kind == "min" else max
        found = [pick(values) for values in zip(*map(_samples, atom.operands), strict=False)]
    else:
        return ()
    # Bounds that were learned from the model may rule these sizes out.
    return found if all(atom.low <= value <= atom.high for value in found) else ()


def is_nonzero(dim: Dim) -> bool:
    """Tell whether a dim is 0 on no run."""
    if not isinstance(dim, Poly):
        return dim != 0
    proofs = remembered(dim)
    found: bool | None = proofs.get("nonzero")
    if found is None:
        divisor = math.gcd(*[factor for monomial, factor in dim.terms.items() if monomial])
        found = dim.terms.get((), 0) % divisor != 0 or at_least(dim, 1) or at_least(-1, dim)
        proofs["nonzero"] = found
    return found


def differ(dim: Dim, other: Dim) -> bool:
    """Tell whether two dims are equal on no run."""
    return is_nonzero(dim - other)


def zero_implies_zero(dim: Dim, other: Dim) -> bool:
    """Tell whether `other` is 0 on every run on which `dim` is."""
    if dim == other or other == 0 or is_nonzero(dim):
        return True
    if not isinstance(dim, Poly) or not isinstance(other, Poly) or len(dim.terms) > 1:
        return False
    (monomial,) = dim.terms
    return all(_vanishes_with(atom, other) for atom in monomial if atom.low <= 0)


def _vanishes_with(atom: Atom, other: Poly) -> bool:
    if all(any(_zero_spreads(atom, factor) for factor in monomial) for monomial in other.terms):
        return True
    if atom.kind == "broadcast":
        return all(zero_implies_zero(operand, other) for operand in atom.operands)
    return atom.kind == "nonzero_or" and any(zero_implies_zero(operand, other) for operand in atom.operands)


def _zero_spreads(atom: Atom, into: Atom) -> bool:
    return atom is into or (into.kind == "broadcast" and from_atom(atom) in into.operands)


def _is_nonnegative(dim: Dim, depth: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not depth or not isinstance(dim, Poly):
        return low >= 0
    proofs = remembered(dim)
    found: bool | None = proofs.get(depth)
    if found is None:
        found = proofs[depth] = _prove_nonnegative(dim, depth)
    return found


def _prove_nonnegative(dim: Poly, depth: int) -> bool:
    for monomial, factor in dim.terms.items():
        if len(monomial) == 1 and monomial[0].kind:
            rest = from_terms(dim.terms | {monomial: 0})
            if _holds_by_operands(rest, factor, monomial[0], depth - 1):
                return True
    return any(len(monomial) > 1 for monomial in dim.terms) and _grows_from_least(dim)


def _holds_by_operands(rest: Dim, factor: int, atom: Atom, depth: int) -> bool:
    """Prove `rest + factor * atom >= 0` from what the atom is a function of."""
    if atom.kind == "div":
        dividend, divisor = atom.operands
        if isinstance(divisor, Poly) or divisor <= 0:
            return False
        least = dividend - (divisor - 1) if factor > 0 else dividend
        return _is_nonnegative(rest * divisor + factor * least + (divisor - 1), depth)
    if atom.kind == "nonzero_or":
        size, fallback = atom.operands
        return factor > 0 and lower_bound(fallback) >= 0 and _is_nonnegative(rest + factor * size, depth)
    if atom.kind == "broadcast" and atom.low < 1:
        return False
    proofs = (_is_nonnegative(rest + factor * operand, depth) for operand in atom.operands)
    return all(proofs) if (atom.kind == "min") == (factor > 0) else any(proofs)


def _grows_from_least(dim: Poly) -> bool:
    """Write each atom as its least value plus a size, which proves `N * T >= N` where `T >= 1`."""
    if any(atom.low == -math.inf for monomial in dim.terms for atom in monomial):
        return False
    shifted: Dim = 0
    for monomial, factor in dim.terms.items():
        shifted = shifted + factor * product(from_atom(atom) + int(atom.low) for atom in monomial)
    if not isinstance(shifted, Poly):
        return shifted >= 0
    return shifted.symbols <= dim.symbols and min(shifted.terms.values()) >= 0
