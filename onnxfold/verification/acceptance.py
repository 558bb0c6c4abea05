"""Acceptance policies: how far a candidate may be from its source, by design."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Acceptance(NamedTuple):
    name: str
    rounding: float = 0.0  # The relative spacing of the candidate's floats, where they are narrower.
    metric: Literal["element", "norm"] = "element"  # Each element's error, or the relative L2 distance.
    slack: float = 1.0  # A factor on the automatic tolerances.
    # The tolerances that the errors of all regions may add up to. None: as much as the source's rounding may.
    accumulation: float | None = None
    extremes: bool = True  # It must also hold on edge values and long axes, not only on ordinary data.


EQUAL = Acceptance("equal")
FLOAT16 = Acceptance("float16", 2.0**-10, "norm", slack=2, accumulation=2.5, extremes=False)
QUANTIZED = Acceptance("quantized", extremes=False)  # Scales fit the range of ordinary data.
BFLOAT16 = FLOAT16._replace(name="bfloat16", rounding=2.0**-7)
