"""Combine what was known about a value with what has just been found. Both are true."""

from __future__ import annotations

from typing import cast

from onnxfold.infer.elements import element_count, unknown_element
from onnxfold.infer.registry import Partial
from onnxfold.ir import Dim, Shape, Value
from onnxfold.ir.dim import MAX_WEIGHT, Poly, simpler, symbol


def _usable(dim: Dim | None) -> Dim | None:
    return None if isinstance(dim, Poly) and dim.weight > MAX_WEIGHT else dim


def refine_shape(value: Value, found: Partial) -> bool:
    """Tell whether the shape changed. A size that is still unknown keeps its symbol."""
    known = value.shape
    if found is None or (found := tuple(found)) == known or value.const is not None:
        return False
    sizes: list[Dim] = []
    for axis, size in enumerate(found):
        if size is not None and (
            size.weight > MAX_WEIGHT if isinstance(size, Poly) else not 0 <= size < 2**63
        ):
            size = None
        if known is None:
            sizes.append(symbol() if size is None else size)
        elif len(known) == len(found):
            sizes.append(known[axis] if size is None else simpler(known[axis], size))
        else:
            return False  # Facts can contradict each other only in code that never runs.
    shape = tuple(sizes)
    value.shape = cast(Shape, found) if shape == found else shape  # Shared, to save memory.
    return shape != known


def refine_elements(value: Value, found: Partial) -> bool:
    """Tell whether the symbolic value changed."""
    known = value.symbolic
    if found is None or value.const is not None or len(found) != element_count(value):
        return False
    usable = [_usable(dim) for dim in found]
    if known is not None:
        pairs = zip(known, usable, strict=True)
        value.symbolic = tuple(old if new is None else simpler(old, new) for old, new in pairs)
    elif not usable or any(dim is not None for dim in usable):
        value.symbolic = tuple(unknown_element(value.dtype) if dim is None else dim for dim in usable)
    return value.symbolic != known


def copy_type(value: Value, source: Value) -> bool:
    """Tell whether the value got a type that it did not have."""
    if value.dtype or value.container is not None:
        return False
    value.dtype, value.container = source.dtype, source.container
    return bool(value.dtype) or value.container is not None
