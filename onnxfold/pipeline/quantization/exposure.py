"""The error that probabilities would have on a sample that the model is unsure of.

Confident samples show almost none, however far their logits move, and a few samples may all be confident.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxfold.ir import Array

_SMALLEST = 1e-30
_LARGEST = 1 - 1e-5  # Float32 holds little of the logit beyond it.
_STEEPEST = 0.25  # The slope of a Sigmoid at 0.


def exposure(want: Any, got: Any) -> float:
    """Return the relative error if one row were a toss-up, and its logits moved as the others do.

    It is 0 for an output that holds no probabilities.
    """
    if not (
        isinstance(want, np.ndarray) and want.dtype.kind == "f" and want.size and want.shape == np.shape(got)
    ):
        return 0.0
    if not (want.min() >= 0 and want.max() <= 1):
        return 0.0
    if want.ndim and want.shape[-1] > 1 and np.allclose(want.sum(-1), 1, atol=1e-3):
        shifts, sides = _margin_shifts(want, got), 2
    else:
        shifts, sides = _logit_shifts(want, got), 1
    if not shifts.size:
        return 0.0
    size = max(float(np.linalg.norm(want)), 0.5)
    return _STEEPEST * math.sqrt(sides * float(np.mean(shifts**2))) / size


def _margin_shifts(want: Array, got: Array) -> Array:
    """How far the lead of each row's best class over its second moves."""
    best = np.argpartition(want, -2, axis=-1)[..., -2:]
    before, after = (np.take_along_axis(side, best, -1).reshape(-1, 2).astype(float) for side in (want, got))
    is_known = (before.min(1) > _SMALLEST) & (after.min(1) > _SMALLEST)
    return np.asarray(np.diff(np.log(after[is_known] / before[is_known])))


def _logit_shifts(want: Array, got: Array) -> Array:
    is_known = (np.minimum(want, got) > 1 - _LARGEST) & (np.maximum(want, got) < _LARGEST)
    before, after = (side[is_known].astype(float) for side in (want, got))
    return np.asarray(np.log(after / (1 - after) * (1 - before) / before))
