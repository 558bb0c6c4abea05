"""Acceptance policies: how far a candidate may be from its source, by design."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.settings.parsing import EVERY_OUTPUT
from onnxfold.tuples import NamedTuple

Budget = Mapping[str, float]  # The mean relative L2 distance that each output may have.


class Acceptance(NamedTuple):
    name: str
    rounding: float = 0.0  # The relative spacing of the candidate's floats, where they are narrower.
    metric: Literal["element", "norm"] = "element"  # Each element's error, or the relative L2 distance.
    slack: float = 1.0  # A factor on the automatic tolerances.
    # The tolerances that the errors of all regions may add up to. None: as much as the source's rounding may.
    accumulation: float | None = None
    extremes: bool = True  # It must also hold on edge values and long axes, not only on ordinary data.
    budget: Mapping[str, float] = {}  # If given, it takes the place of the tolerances.
    brief: bool = False  # The user's data is meant for calibration, and may be large: a part of it will do.

    def within(self, budget: Budget) -> Acceptance:
        return self._replace(budget=budget, extremes=False) if budget else self


EQUAL = Acceptance("equal")
BEFORE_QUANTIZING = EQUAL._replace(brief=True)
FLOAT16 = Acceptance("float16", 2.0**-10, "norm", slack=2, accumulation=2.5, extremes=False)
QUANTIZED = Acceptance("quantized", extremes=False)  # Scales fit the range of ordinary data.
BFLOAT16 = FLOAT16._replace(name="bfloat16", rounding=2.0**-7)


def limit_of(budget: Budget, output: str) -> float | None:
    return budget.get(output, budget.get(EVERY_OUTPUT))


def check_budget(budget: Budget, outputs: Collection[str]) -> None:
    for name in budget:
        if name != EVERY_OUTPUT and name not in outputs:
            hint = did_you_mean(name, outputs) or f" It has {', '.join(map(repr, list(outputs)[:6]))}."
            raise OptionError(f"--max-error: the model has no output {name!r}.{hint}")
