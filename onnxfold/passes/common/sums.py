"""How long a sum may be for kernels that add one term at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxfold.ir import Value
from onnxfold.ir.dim_bounds import upper_bound
from onnxfold.rewrite import Builder

MAX_TERMS = 8192


def is_short_sum(x: Value, axes: Sequence[int], build: Builder) -> bool:
    """Tell whether reducing these axes, or all if there are none, adds few enough terms for the target."""
    sizes = x.shape and [x.shape[axis] for axis in axes or range(len(x.shape))]
    is_short = sizes is not None and math.prod(map(upper_bound, sizes)) <= MAX_TERMS
    return is_short or not build.target.has_quirk("serial-sums")
