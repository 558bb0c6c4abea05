"""The report of a run: plain data, which is also its JSON form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from onnxfold.version import __version__

if TYPE_CHECKING:
    from onnxfold.verification.profile import Profile

SCHEMA = 1
DEAD_NODES = "remove-dead-nodes"  # Counted among the passes, though it is none.

Status = Literal["verified", "unverified", "mismatch", "gate-failed", "error"]


class RolledBack(TypedDict):
    """A rewrite that changed the outputs, and was left out."""

    pass_name: str
    rule: str
    nodes: list[str]
    everywhere: bool  # The rule failed so often that it was left out at every node.
    reason: str
    repro: str | None  # A small model on which the rule fires, if one was asked for.


class Remark(TypedDict):
    """A node that a pass left alone, or that the target lacks. `node` is empty for the whole model."""

    source: str  # The pass, the target or the budget.
    node: str
    operator: str
    reason: str


class SpeedReport(TypedDict):
    """The result against the source. Times are those of one run."""

    speedup: float
    noise: float | None  # As a share of the speed-up. None after a single race.
    seconds_before: float
    seconds_after: float
    runtime: str
    threads: int
    clock: str  # "processor" or "wall".
    inputs: list[dict[str, list[int]]]  # The shapes of each feed. The profiles are of the first.
    profile_before: Profile | None
    profile_after: Profile | None


class Trial(TypedDict):
    alternative: str
    outcome: str  # "kept", "no gain", "slower", "refused" or "untried".
    speedup: float | None  # Over the best result before it.
    noise: float | None
    reason: str


class Tuning(TypedDict):
    config: dict[str, Any]  # With the run's other options, it gives the same result without timing.
    trials: list[Trial]
    seconds: float


class LayerReport(TypedDict):
    """One weight of the exact result, with the form that `--quantize` gave it."""

    weight: str
    node: str  # Its first reader.
    operator: str
    shape: list[int]
    form: str
    error: float | None  # What this layer alone adds to an output, as far as the search could tell.
    bytes_before: int
    bytes_after: int
    seconds_saved: float
    reason: str  # Why it could not take another form.


class Quantization(TypedDict):
    speedup: float | None  # Over the exact result, if it was timed.
    layers: list[LayerReport]


class ModelReport(TypedDict):
    """What happened to one model. A figure that the run did not reach is None."""

    source: str
    output: str | None  # None if nothing was written.
    status: Status
    exit_status: int
    message: str  # The error; else what the check found, or why it did not run.
    seconds: float
    cached: bool  # A batch found it already done.
    nodes_before: int | None
    nodes_after: int | None
    bytes_before: int | None
    bytes_after: int | None
    opset_before: int | None
    opset_after: int | None
    operators_before: dict[str, int]
    operators_after: dict[str, int]
    rewrites: dict[str, int]  # By pass.
    rules: dict[str, int]  # By rule.
    samples: list[dict[str, Any]]  # Each rule's first rewrite; see `rewrite.log.sample`.
    rolled_back: list[RolledBack]
    left_alone: list[Remark]
    violations: list[Remark]
    check: dict[str, Any] | None  # See `Verdict.to_json`.
    runtime: dict[str, Any] | None  # Where else the result was run; see `RuntimeVerdict.to_json`.
    speed: SpeedReport | None
    tuning: Tuning | None
    accuracy: dict[str, Any] | None  # Of a lossy model; see `Accuracy.to_json`.
    quantization: Quantization | None
    notes: list[str]
    warnings: list[str]


class PackageReport(TypedDict):
    """The files that lie with a batch's models. Their names lead from `source`."""

    source: str
    output: str
    copied: list[str]  # With those that were there already.
    left_out: dict[str, str]  # The reason for each.
    warnings: list[str]
    errors: list[str]


def new_report(source: str, message: str = "", exit_status: int = 3) -> ModelReport:
    """Return the report of a model that has not been started, or that failed before it could be."""
    return ModelReport(
        source=source, output=None, status="error", exit_status=exit_status, message=message, seconds=0.0,
        cached=False, nodes_before=None, nodes_after=None, bytes_before=None, bytes_after=None,
        opset_before=None, opset_after=None, operators_before={}, operators_after={}, rewrites={}, rules={},
        samples=[], rolled_back=[], left_alone=[], violations=[], check=None, notes=[], warnings=[],
        runtime=None, speed=None, tuning=None, accuracy=None, quantization=None,
    )  # fmt: skip


def document(models: Sequence[ModelReport], packages: Sequence[PackageReport] = ()) -> dict[str, Any]:
    """Return the whole JSON report."""
    whole = {"schema": SCHEMA, "version": __version__, "models": list(models)}
    return whole | {"packages": list(packages)} if packages else whole
