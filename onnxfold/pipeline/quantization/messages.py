"""The messages between the judge of `--quantize` and its worker."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from onnxfold.passes.precision.quantize.form import Recipe
from onnxfold.passes.precision.quantize.writing import QuantizeOptions
from onnxfold.report.schema import Quantization
from onnxfold.rewrite import Plan
from onnxfold.settings.options import CheckOptions
from onnxfold.verification.acceptance import Budget
from onnxfold.verification.verdict import Accuracy


class Job(NamedTuple):
    exact: Path
    plan: Plan  # Without passes.
    settings: QuantizeOptions
    check: CheckOptions  # Its data fits the exact result.
    budget: Budget


class Proposal(NamedTuple):
    recipe: Recipe | None
    notes: list[str]
    reason: str = ""  # Why the search is over, if there is no recipe.


class Proof(NamedTuple):
    """What a file showed on the samples that the search did not use."""

    accuracy: Accuracy
    quantization: Quantization


class NothingFitsError(Exception):
    """The exact model is the result. The message completes the sentence that says so."""
