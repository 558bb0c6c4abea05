"""Functions of dims beyond + and *. What does not reduce to a polynomial becomes an atom."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from onnxfold.ir.dim import (
    MAX_WEIGHT,
    Atom,
    Dim,
    Monomial,
    Poly,
    Shape,
    from_atom,
    from_terms,
    opaque,
    operands_of,
    product,
    remembered,
    symbols_of,
    terms_of,
    too_heavy,
)
from onnxfold.ir.dim_bounds import at_least, bounds, differ, lower_bound, upper_bound, zero_implies_zero

_MAX_BROADCAST_OPERANDS = 16


def exact_div(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the dim `q` with `q * divisor == dividend`, if there is one."""
    if not isinstance(dividend, Poly):
        if isinstance(divisor, Poly):
            return 0 if dividend == 0 else None
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    proofs = remembered(dividend)
    key = ("/", divisor)
    if key not in proofs:
        proofs[key] = _divide(dividend, divisor)
    quotient: Dim | None = proofs[key]
    return quotient


def _divide(dividend: Dim, divisor: Dim) -> Dim | None:
    if not isinstance(divisor, Poly):
        terms = terms_of(dividend)
        if divisor == 0 or any(factor % divisor for factor in terms.values()):
            return None
        return from_terms({monomial: factor // divisor for monomial, factor in terms.items()})
    if dividend == divisor:
        return 1
    lead = max(divisor.terms, key=_graded)
    quotient: Dim = 0
    for _ in range(MAX_WEIGHT):
        if not isinstance(dividend, Poly):
            return quotient if dividend == 0 else None
        top = max(dividend.terms, key=_graded)
        left = list(top)
        for atom in lead:
            if atom not in left:
                return None
            left.remove(atom)
        factor, remainder = divmod(dividend.terms[top], divisor.terms[lead])
        if remainder:
            return None
        step = from_terms({tuple(left): factor})
        quotient, dividend = quotient + step, dividend - step * divisor
    return None


def _graded(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def floor_div(dividend: Dim, divisor: Dim) -> Dim:
    """Divide, rounding down. The result means nothing on a run where the divisor is 0."""
    if isinstance(divisor, Poly):
        if (quotient := exact_div(dividend, divisor)) is not None:
            return quotient
        common = math.gcd(*terms_of(dividend).values(), *divisor.terms.values())
        if common > 1:
            return floor_div(floor_div(dividend, common), floor_div(divisor, common))
        low, high = bounds(dividend)
        reach = max(-low, high)
        least = 0 if low >= 0 and lower_bound(divisor) >= 0 else -reach
        return opaque("div", (dividend, divisor), least, reach)
    if not isinstance(dividend, Poly) or divisor == 0:
        return dividend // divisor if not isinstance(dividend, Poly) and divisor else 0
    if divisor < 0:
        return floor_div(-dividend, -divisor)
    whole = from_terms({monomial: factor // divisor for monomial, factor in dividend.terms.items()})
    rest = {monomial: factor % divisor for monomial, factor in dividend.terms.items()}
    common = math.gcd(divisor, *[factor for monomial, factor in rest.items() if monomial])
    reduced = from_terms({monomial: factor // common for monomial, factor in rest.items()})
    return whole + _divide_remainder(reduced, divisor // common)


def _divide_remainder(dividend: Dim, divisor: int) -> Dim:
    if not isinstance(dividend, Poly):
        return dividend // divisor
    offset = dividend.terms.get((), 0)
    inner = operands_of(dividend - offset, "div")
    if inner and not isinstance(inner[1], Poly):
        return floor_div(inner[0] + offset * inner[1], inner[1] * divisor)
    low, high = (end if abs(end) == math.inf else end // divisor for end in bounds(dividend))
    return int(low) if low == high else opaque("div", (dividend, divisor), low, high)


def ceil_div(dividend: Dim, divisor: int) -> Dim:
    """Divide by a positive number, rounding up."""
    return floor_div(dividend + (divisor - 1), divisor)


def minimum(first: Dim, second: Dim) -> Dim:
    return _extreme("min", first, second, min, lambda a, b: at_least(b, a))


def maximum(first: Dim, second: Dim) -> Dim:
    return _extreme("max", first, second, max, at_least)


def _extreme(
    kind: str,
    first: Dim,
    second: Dim,
    pick: Callable[[Sequence[float]], float],
    beats: Callable[[Dim, Dim], bool],
) -> Dim:
    if beats(first, second):
        return first
    if beats(second, first):
        return second
    kept: list[Dim] = []
    for dim in (*(operands_of(first, kind) or (first,)), *(operands_of(second, kind) or (second,))):
        if not any(beats(other, dim) for other in kept):
            kept = [*(other for other in kept if not beats(dim, other)), dim]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    return opaque(kind, tuple(kept), pick(lows), pick(highs), ordered=False)


def nonzero_or(size: Dim, fallback: Dim) -> Dim:
    """Return `size`, or `fallback` where that is 0: how Reshape reads a size that it is given."""
    if size == 0:
        return fallback
    if zero_implies_zero(size, fallback):
        return size
    if operands_of(fallback, "nonzero_or")[:1] == (size,):
        return fallback
    low = min(lower_bound(size) or 1, lower_bound(fallback))
    return opaque("nonzero_or", (size, fallback), low, max(upper_bound(size), upper_bound(fallback)))


def broadcast(first: Dim, second: Dim) -> Dim:
    """Return the size that two sizes broadcast to, on every run where they do."""
    if second == 1 or first == second:
        return first
    if first == 1 or not isinstance(second, Poly):
        return second
    if not isinstance(first, Poly):
        return first
    proofs = remembered(first)
    found: Dim | None = proofs.get(("broadcast", second))
    if found is None:
        found = proofs["broadcast", second] = _broadcast_unknowns(first, second)
    return found


def _broadcast_unknowns(first: Poly, second: Poly) -> Dim:
    left = operands_of(first, "broadcast") or (first,)
    right = operands_of(second, "broadcast") or (second,)
    kept = [*left, *(dim for dim in right if dim not in left)]
    if len(kept) in (len(left), len(right)):
        return first if len(kept) == len(left) else second
    if len(kept) > _MAX_BROADCAST_OPERANDS:
        return too_heavy()
    kept.sort(key=lambda dim: dim.weight if isinstance(dim, Poly) else 0)
    if (never_one := next((dim for dim in kept if differ(dim, 1)), None)) is not None:
        return never_one
    related = any(not isinstance(dim, Poly) or dim.weight > 1 for dim in kept)  # Plain symbols are not.
    for dim in kept[::-1] if related else ():
        others = [other for other in kept if other is not dim]
        if others and _is_one_with(dim, others):
            kept = others
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    return opaque("broadcast", tuple(kept), max(lows) if min(lows) >= 1 else 0, max(highs), ordered=False)


def _is_one_with(dim: Dim, others: Sequence[Dim]) -> bool:
    """Tell whether a size is 1 whenever all the others are, so that it never decides the result."""
    if not isinstance(dim, Poly) or dim.symbols.isdisjoint(symbols_of(others)):
        return False
    if lower_bound(dim) >= 1 and any(at_least(other, dim) for other in others):
        return True
    monomials = [monomial for other in others if len(terms_of(other)) == 1 for monomial in terms_of(other)]
    ones = {atom: 1 for monomial in monomials if all(a.low >= 0 for a in monomial) for atom in monomial}
    return substitute(dim, ones) == 1


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    """Return the shape that these broadcast to; None if one is unknown or they cannot."""
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if len(shape) > len(result):
            result, shape = shape, result
        lead = len(result) - len(shape)
        if shape and shape != result[lead:]:
            sizes = list(result)
            for axis, size in enumerate(shape, lead):
                if size == 1 or size == (other := sizes[axis]):
                    continue
                if type(size) is int and type(other) is int and other != 1:
                    return None
                sizes[axis] = broadcast(other, size)
            result = tuple(sizes)
    return result


def broadcasts_into(shape: Shape | None, target: Shape | None) -> bool:
    """Tell whether broadcasting `shape` with `target` gives `target`, on every run where it works."""
    return target is not None and broadcast_shapes(target, shape) == target


_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "div": floor_div,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "nonzero_or": nonzero_or,
}


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    """Put in values for atoms, and simplify again under today's bounds."""
    if not isinstance(dim, Poly):
        return dim
    if dim.atom is not None and not dim.atom.kind:
        return values.get(dim.atom, dim)
    result: Dim = 0
    for monomial, factor in dim.terms.items():
        result = result + factor * product(_substitute_atom(atom, values) for atom in monomial)
    return result


def _substitute_atom(atom: Atom, values: Mapping[Atom, Dim]) -> Dim:
    if atom in values:
        return values[atom]
    if not atom.kind:
        return from_atom(atom)
    return reduce(_FUNCTIONS[atom.kind], [substitute(operand, values) for operand in atom.operands])
