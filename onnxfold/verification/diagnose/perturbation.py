"""Disturb values by about as much as rounding does, to see how far a model magnifies that."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfold.tuples import NamedTuple
from onnxfold.verification.tolerance import is_float


class Allowance(NamedTuple):
    share: float  # The share by which each element is moved.
    margin: float  # An error may be this many times what the perturbation causes.
    accumulation: float  # Regions that each agree may add up to this many tolerances with no cause shown.


def allowance(rounding: float) -> Allowance:
    """In half precision one rounding is already a sizeable error, which leaves little room."""
    return Allowance(rounding, 2, 1) if rounding > 1e-4 else Allowance(4 * rounding, 16, 10)


def is_exact(value: Any) -> bool:
    """Tell whether most elements are whole numbers, halves and the like, which no rounding has touched."""
    return not is_float(value) or 2 * np.count_nonzero(perturb(value, 0, 0) != value) <= value.size


def perturb(value: Any, share: float, seed: int, sign: int = 1) -> Any:
    """Move each element up or down at random, but for whole numbers, halves and the like: those are exact."""
    if not is_float(value):
        return value
    limits = np.finfo(value.dtype)
    # On the bits, where neighbouring floats are neighbouring integers: numpy is slow at float16.
    bits = np.ascontiguousarray(value).reshape(-1).view(f"i{value.itemsize}")
    step = max(1, round(share / float(limits.eps)))
    largest = int(np.array(limits.max).view(bits.dtype))
    magnitudes = bits & np.iinfo(bits.dtype).max
    is_rounded = (
        (bits & ((1 << limits.nmant // 2) - 1) != 0) & (magnitudes > step) & (magnitudes < largest - step)
    )
    directions = np.random.default_rng(seed).integers(0, 2, bits.size, np.int8) * np.int8(2) - np.int8(1)
    moved = bits + (directions * is_rounded).astype(bits.dtype) * (sign * step)
    return moved.view(value.dtype).reshape(value.shape)
