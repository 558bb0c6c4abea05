"""How long a sum may be for kernels that add one term at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnxfold.ir import Value
from onnxfold.ir.dim_bounds import upper_bound

# onnxruntime's ReduceSum keeps several running sums, and its other reductions one. On equal terms they are
# 4e-5 off at 4,096 terms and 1e-2 at a million, over ten times as much.
MAX_TERMS = 8192


def is_short_sum(x: Value, axes: Iterable[int]) -> bool:
    """Tell whether reducing these axes, or all if there are none, provably adds few terms."""
    if x.shape is None:
        return False
    return math.prod(upper_bound(x.shape[axis]) for axis in list(axes) or range(len(x.shape))) <= MAX_TERMS
