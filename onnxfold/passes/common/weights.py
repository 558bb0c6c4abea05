"""Guards for rules that change weights."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES


def can_rewrite(weight: Value, limit: int = SMALL_BYTES) -> bool:
    """Tell whether a changed copy can take a constant's place: the old one must go, or be small."""
    return weight.const is not None and (len(weight.uses) == 1 or weight.const.nbytes <= limit)


def fits(array: Array, dtype: int) -> bool:
    """Tell whether every element is finite, and stays so in this float type."""
    with np.errstate(over="ignore"):
        return bool(np.isfinite(array.astype(dtypes.to_numpy(dtype))).all())
