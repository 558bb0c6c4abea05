"""How far another runtime's result is from onnxruntime's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxfold.verification.acceptance import EQUAL
from onnxfold.verification.probes.flow import Flow
from onnxfold.verification.tolerance import Gap, Tolerance, is_float

# Relative L2 distances. Between the two, only inner tensors tell an approximation from a hidden fault.
PLAIN_ROUNDING = 1e-4
WRONG = 1e-2

BY_NORM = EQUAL._replace(metric="norm")


def conformed(want: Any, got: Any) -> Any:
    """Undo what runtimes need not agree on: the width of a type, and axes of size 1."""
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return got
    if want.squeeze().shape == got.squeeze().shape or want.size == got.size == 0:
        got = got.reshape(want.shape)
    if want.dtype.kind not in "biuf" or got.dtype.kind not in "biuf":
        return got
    converted = got.astype(want.dtype)
    return converted if is_float(want) or np.array_equal(converted, got) else got


def distance(flow: Flow, name: str, want: Any, got: Any) -> Gap:
    """For discrete values it is the share that differs, where floats decided them, and else infinite."""
    rounding = flow.rounding.get(name, 0.0)
    tolerance = Tolerance(rounding, name in flow.squashed, acceptance=BY_NORM)
    gap = tolerance.gap(want, tolerance.settled(want, conformed(want, got)))
    return gap if is_float(want) or rounding or not gap.peak else gap._replace(peak=math.inf)
