"""The elements of small integer and boolean tensors, as dims."""

from __future__ import annotations

import math

from onnxfold.infer.registry import UnknownError, number
from onnxfold.ir import Dim, Node, Tensor, Value, dtypes
from onnxfold.ir.dim import MAX_SIZE, Poly, symbol
from onnxfold.ir.dim_bounds import bounds
from onnxfold.ir.dim_math import substitute

MAX_ELEMENTS = 64
# A model that computes its sizes in 32 bits is made for axes up to this.
_MAX_NARROW_SIZE = 2**30 - 2**20

RANGES: dict[int, tuple[int, int]] = {
    dtypes.BOOL: (0, 1),
    **{dtype: (0, 2 ** dtypes.bits(dtype) - 1) for dtype in dtypes.UNSIGNED},
    **{
        dtype: (-(2 ** (dtypes.bits(dtype) - 1)), 2 ** (dtypes.bits(dtype) - 1) - 1)
        for dtype in dtypes.SIGNED
    },
}


def element_count(value: Value) -> int | None:
    """Return the size of a value whose elements are worth following."""
    if value.dtype not in RANGES or value.shape is None:
        return None
    count = 1
    for dim in value.shape:
        if isinstance(dim, Poly):
            return None
        count *= dim
    return count if count <= MAX_ELEMENTS else None


def known_elements(value: Value) -> tuple[Dim, ...] | None:
    """Return the flattened elements of a small constant or symbolic value. True is 1."""
    const = value.const
    if const is None:
        return value.symbolic
    if const.dtype not in RANGES or const.size > MAX_ELEMENTS:
        return None
    return const.answer(_flattened)


def _flattened(const: Tensor) -> tuple[int, ...]:
    return tuple(map(int, const.numpy().reshape(-1).tolist()))


def elements(value: Value) -> tuple[Dim, ...] | None:
    """Like `known_elements`, but name the elements of a short list that nothing is known about."""
    found = known_elements(value)
    if (
        found is None
        and (count := element_count(value)) is not None
        and count <= 16
        and (value.rank or 0) < 2
    ):
        found = value.symbolic = tuple(unknown_element(value.dtype) for _ in range(count))
    return found


def unknown_element(dtype: int) -> Poly:
    return symbol("", *RANGES[dtype])


def elements_of(value: Value) -> tuple[Dim, ...]:
    found = elements(value)
    if found is None:
        raise UnknownError
    return found


def listed(node: Node, name: str, index: int) -> tuple[Dim, ...]:
    """Read integers that moved from an attribute to an input; nothing where they are not given."""
    value = node.input(index)
    return tuple(node.attributes.get(name, ())) if value is None else elements_of(value)


def listed_numbers(node: Node, name: str, index: int) -> list[int]:
    return [number(dim) for dim in listed(node, name, index)]


def fits(dim: Dim, dtype: int) -> bool:
    """Tell whether the type holds this dim on every run, so that computing it cannot wrap around."""
    least, greatest = RANGES[dtype]
    low, high = bounds(dim)
    if least <= low and high <= greatest:
        return True
    if not isinstance(dim, Poly):
        return False
    if dtypes.bits(dtype) == 32:
        sizes = [atom for atom in dim.symbols if atom.high == MAX_SIZE]
        low, high = bounds(substitute(dim, {a: symbol("", a.low, _MAX_NARROW_SIZE) for a in sizes}))
        return least <= low and high <= greatest
    if dtype != dtypes.INT64:
        return False
    reach = 0.0
    for monomial, factor in dim.terms.items():
        if any(atom.low < 0 or atom.high > 4 * MAX_SIZE or monomial.count(atom) > 2 for atom in monomial):
            return False
        reach += abs(factor) * min(math.prod(atom.high for atom in monomial), MAX_SIZE)
    return reach < greatest
