"""The result of a check."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

from onnxfold.tuples import NamedTuple

if TYPE_CHECKING:
    from onnxfold.verification.placement import Placement

Status = Literal["verified", "unverified", "mismatch"]


class OutputDifference(NamedTuple):
    """One output's worst error over all runs, relative to the output's own scale.

    The error is infinite where types, shapes or the places of NaN and Inf differ.
    """

    name: str
    error: float
    tolerance: float


class OutputAccuracy(NamedTuple):
    """One output of a lossy model. `error` and `cosine` are means over the samples."""

    name: str
    error: float
    worst: float  # The error of the worst sample.
    cosine: float | None
    top1: float | None  # The share of rows whose largest element stays in its place, or of equal labels.
    budget: float | None

    @property
    def share(self) -> float:
        """How much of its budget the output uses."""
        return self.error / self.budget if self.budget else 0.0


class Accuracy(NamedTuple):
    samples: int
    generated: bool  # The inputs were not the user's.
    outputs: tuple[OutputAccuracy, ...]

    @property
    def tightest(self) -> OutputAccuracy | None:
        """The output that uses most of its budget."""
        return max((each for each in self.outputs if each.budget), key=lambda each: each.share, default=None)

    def to_json(self) -> dict[str, Any]:
        outputs = [
            each._asdict() | {"error": _finite(each.error), "worst": _finite(each.worst)}
            for each in self.outputs
        ]
        return {"samples": self.samples, "generated": self.generated, "outputs": outputs}


class Verdict(NamedTuple):
    """What a check found. Its lines quote names from the model, so show them as plain text."""

    status: Status
    reason: str
    outputs: tuple[OutputDifference, ...] = ()
    first_difference: str | None = None  # The first tensor where the models part.
    covered: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    cut_short: bool = False  # Time or memory ran out, so another try may get further.
    accuracy: Accuracy | None = None  # Of a candidate that is lossy, by design or in fact.
    placement: Placement | None = None  # Under a provider other than the CPU.
    spoils_worker: bool = False  # A run failed on a device, which may now fail whatever it is given.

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
            "placement": self.placement and self.placement.to_json(),
        }


class RuntimeVerdict(NamedTuple):
    """What became of a model in the runtime that it is meant for."""

    name: str
    status: Literal["right", "wrong", "refused", "not-run"]
    reason: str
    version: str | None = None
    error: float | None = None  # The worst relative L2 distance of an output.
    suspects: tuple[str, ...] = ()  # A result of each node that may be to blame, the likeliest first.
    shapes: tuple[str, ...] = ()  # Of the dynamic inputs in the first run, as --input-shape takes them.
    cut_short: bool = False

    @property
    def failed(self) -> bool:
        return self.status in ("wrong", "refused")

    def __str__(self) -> str:
        where = f"{self.name} {self.version}" if self.version else self.name
        words = {"refused": "refused by", "not-run": "not run in"}.get(self.status, f"{self.status} in")
        return f"{words} {where}: {self.reason}"

    def to_json(self) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in ("name", "version", "status", "reason", "cut_short")}
        return plain | {"error": _finite(self.error), "summary": str(self), "respelt": []}


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
