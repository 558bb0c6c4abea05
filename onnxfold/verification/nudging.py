"""Disturb values by about as much as rounding does, to see how far a model magnifies that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from onnxfold.ir import Array
from onnxfold.verification.measure import is_float


class Allowance(NamedTuple):
    nudge: float  # The share by which each element is moved.
    margin: float  # An error may be this many times what the nudge causes.
    accumulation: float  # Regions that each agree may add up to this many tolerances with no cause shown.


def allowance(rounding: float) -> Allowance:
    """In half precision one rounding is already a sizeable error, which leaves little room."""
    return Allowance(rounding, 2, 1) if rounding > 1e-4 else Allowance(4 * rounding, 16, 10)


def _is_rounded(value: Array) -> Array:
    """Mark the elements that rounding made. Whole numbers, halves and the like are exact."""
    spare_bits = np.finfo(value.dtype).nmant // 2
    bits = np.ascontiguousarray(value).reshape(value.shape).view(f"u{value.itemsize}")
    return np.asarray((bits & ((1 << spare_bits) - 1) != 0) & np.isfinite(value))


def nudge(value: Any, share: float, seed: int, sign: int) -> Any:
    if not is_float(value):
        return value
    steps = np.random.default_rng(seed).integers(0, 2, value.shape, np.int8) * 2 - 1
    moved = value * (1 + np.asarray(steps * sign, value.dtype) * value.dtype.type(share))
    return np.where(_is_rounded(value) & np.isfinite(moved), moved, value)
