"""The messages between the judge of `--quantize` and its worker."""

from __future__ import annotations

from pathlib import Path

from onnxfold.passes.precision.quantize.form import Recipe
from onnxfold.passes.precision.quantize.writing import QuantizeOptions
from onnxfold.report.schema import LayerReport
from onnxfold.rewrite import Plan
from onnxfold.settings.options import CheckOptions
from onnxfold.settings.parsing import EVERY_OUTPUT
from onnxfold.tuples import NamedTuple
from onnxfold.verification.acceptance import Budget
from onnxfold.verification.verdict import Accuracy

DEFAULT_BUDGET = {EVERY_OUTPUT: 0.02}


class Job(NamedTuple):
    exact: Path
    plan: Plan  # Without passes.
    settings: QuantizeOptions
    check: CheckOptions  # Its data fits the exact result.
    budget: Budget

    @property
    def is_static(self) -> bool:
        """Whether the target wants Q/DQ throughout."""
        return self.plan.target.is_slow_at("float-arithmetic")

    @property
    def is_timed(self) -> bool:
        """A device that wants Q/DQ throughout is not this processor."""
        return self.settings.timing and not self.is_static


class Proposal(NamedTuple):
    recipe: Recipe | None
    notes: list[str]
    reason: str = ""  # Why the search is over, if there is no recipe.


class Proof(NamedTuple):
    """What a file showed on the samples that the search did not use."""

    accuracy: Accuracy
    layers: list[LayerReport]
    computes: bool  # It has int8 arithmetic, which must earn its error in speed.


class Failure(NamedTuple):
    reason: str
    excess: float | None = None  # Its error, in budgets. None if it was too slow, or did not run.


class NothingFitsError(Exception):
    """The exact model is the result. The message completes the sentence that says so."""
