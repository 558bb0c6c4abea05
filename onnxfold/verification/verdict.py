"""The result of a check."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

Status = Literal["verified", "unverified", "mismatch"]


class OutputDifference(NamedTuple):
    """One output's worst error over all runs, relative to the output's own scale.

    The error is infinite where types, shapes or the places of NaN and Inf differ.
    """

    name: str
    error: float
    tolerance: float


class Verdict(NamedTuple):
    """What a check found. Its lines quote names from the model, so show them as plain text."""

    status: Status
    reason: str
    outputs: tuple[OutputDifference, ...] = ()
    first_difference: str | None = None  # The first tensor where the models part.
    covered: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    cut_short: bool = False  # Time or memory ran out, so another try may get further.

    @property
    def largest_error(self) -> float | None:
        """The worst error of any output, or None if no output was compared."""
        return max((output.error for output in self.outputs), default=None)

    def to_json(self) -> dict[str, Any]:
        """Return plain data. JSON has no infinity, so an infinite error is null."""
        return {
            "status": self.status,
            "reason": self.reason,
            "largest_error": _finite(self.largest_error),
            "outputs": [
                {"name": output.name, "error": _finite(output.error), "tolerance": output.tolerance}
                for output in self.outputs
            ],
            "first_difference": self.first_difference,
            "covered": list(self.covered),
            "not_covered": list(self.not_covered),
            "cut_short": self.cut_short,
        }


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
