"""Guards for rules that change weights."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES


def can_rewrite(weight: Value, limit: int = SMALL_BYTES) -> bool:
    """Tell whether a changed copy can take a constant's place: the old one must go, or be small."""
    const, others = weight.const, len(weight.uses) - 1
    if const is None or others <= 0:
        return const is not None
    # Each reader may take a copy. A vector is small beside the layer that it belongs to.
    is_vector = const.size == max(const.shape, default=1)
    return const.nbytes * (1 if is_vector else others) <= limit


def fits(array: Array, dtype: int) -> bool:
    """Tell whether every element is finite, and stays so in this float type."""
    with np.errstate(over="ignore"):
        return bool(np.isfinite(array.astype(dtypes.to_numpy(dtype))).all())
