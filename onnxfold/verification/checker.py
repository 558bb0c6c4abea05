"""The worker's side of a check: it holds the source's runs, and answers for each candidate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from onnxfold.errors import ModelError, UnverifiedError
from onnxfold.io import weightless_proto
from onnxfold.runtimes import Level, LoadOptions, RunError, Runtime, TooNewError, Values
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification.check import CheckSetup, IfLost, Sample
from onnxfold.verification.compare.candidate import Comparison
from onnxfold.verification.inputs.search import MisfitError
from onnxfold.verification.options import OpenedDim
from onnxfold.verification.probes.model import read_proto
from onnxfold.verification.reference import Reference
from onnxfold.verification.verdict import RuntimeVerdict, Verdict

_LEVELS: dict[Level, str] = {"none": "", "all": " with default session options"}

_SLOW_SECONDS = 0.2  # For one run. A brief check then offers one size for timing.


class Checker:
    """Making one runs the source. `announce` tells the parent what a crash would mean."""

    def __init__(self, setup: CheckSetup, announce: Callable[[IfLost], None]) -> None:
        np.seterr(all="ignore")
        self._setup = setup
        self._reference: Reference | None = None
        self._failure = RunError("it was not tried")
        self._runtime = OnnxRuntime.chosen_by(setup.options)
        try:
            if not setup.load_only:
                self._reference = Reference(setup, self._runtime, announce)
        except RunError as error:
            self._failure = error
        self._origin = None
        self._has_compared = False
        if self._reference and setup.edits.origin and not self._reference.stubs.operators:
            from onnxfold.verification.compare.origin import OriginComparison

            self._origin = OriginComparison(self._reference, setup.edits.origin)

    def idle(self) -> None:
        if self._reference is not None:
            with suppress(RunError):  # A comparison meets it again, and reports it.
                self._reference.look_ahead()

    def ranges(self) -> dict[str, float]:
        return self._reference.ranges if self._reference else {}

    def first_feed(self) -> Values:
        if self._reference is None:
            raise UnverifiedError(self._why_not("the model").reason)
        return self._reference.cases[0].feed

    def given_feeds(self) -> list[Values]:
        if self._reference is None:
            raise UnverifiedError(self._why_not("the source").reason)
        if lacking := self._reference.stubs.operators:
            raise UnverifiedError(f"onnxruntime lacks {', '.join(lacking)}")
        return [case.feed for case in self._reference.cases]

    def samples(self) -> list[Sample]:
        if self._reference is None:
            raise UnverifiedError(self._why_not("the model").reason)
        cases = self._reference.cases[: 1 if self._setup.options.data is None else None]
        by_size = {tuple(getattr(v, "shape", ()) for v in case.feed.values()): case for case in cases[::-1]}
        ordered = sorted(by_size.values(), key=lambda case: case.cost)
        places = dict.fromkeys([len(ordered) // 2, 0, len(ordered) - 1])  # A typical size, then both ends.
        if self._setup.acceptance.brief and ordered[-1].seconds > _SLOW_SECONDS:
            places = dict.fromkeys([(len(ordered) - 1) // 2])
        return [Sample(ordered[place].feed, ordered[place].outputs) for place in places]

    def compare(self, path: Path) -> Verdict:
        setup = self._setup
        second = "the second model" if setup.foreign else "the result"
        try:
            proto, folder = read_proto(path, setup.options.allow_outside_weights)
        except ModelError as error:
            if setup.foreign:
                raise
            return Verdict("mismatch", f"the result cannot be read: {error}")
        failures = self._runtime.device_failures
        if self._reference is not None and self._has_compared:
            self._reference.keep_sessions()
        self._has_compared = True
        if self._reference is None:
            verdict = self._why_not("the first model" if setup.foreign else "the source")
        else:
            verdict = self._with_origin(Comparison(self._reference, path, second).verdict(proto, folder))
        if verdict.status == "unverified" and (fault := _load_fault(setup, self._runtime, path)):
            return Verdict("mismatch", f"{second} {fault}")
        has_failed = verdict.status == "mismatch" and self._runtime.device_failures > failures
        return verdict._replace(spoils_worker=has_failed)

    def compare_opened(self, path: Path, dims: Sequence[OpenedDim]) -> Verdict:
        from onnxfold.verification.compare.opened import OpenedComparison

        if self._reference is None:
            return self._why_not("the source")
        proto, folder = read_proto(path, self._setup.options.allow_outside_weights)
        return self._with_origin(OpenedComparison(self._reference, dims).verdict(proto, folder))

    def _with_origin(self, verdict: Verdict) -> Verdict:
        return verdict if self._origin is None else self._origin.added_to(verdict)

    def run_in(self, name: str, path: Path, scratch: Path, locate: bool, lossy: bool) -> RuntimeVerdict:
        from onnxfold.verification.elsewhere.trial import run_in

        if self._reference is None:
            return RuntimeVerdict(name, "not-run", self._why_not("the source").reason)
        if name == self._runtime.name:
            return RuntimeVerdict(name, "right", "the check itself ran there", self._runtime.version)
        return run_in(name, self._reference, path, scratch, locate, lossy)

    def _why_not(self, source: str) -> Verdict:
        error = self._failure
        if error.node is None and not isinstance(error, MisfitError):
            reason = f"onnxruntime cannot run {source}: {error}"
            return Verdict("unverified", reason, cut_short=error.exhausted)
        advice = "ran on none of the inputs tried, so give --data or --test-shape"
        return Verdict("unverified", f"{source} {advice}; it stops at {error}")


def _load_fault(setup: CheckSetup, runtime: Runtime, candidate: Path) -> str | None:
    """Return words that follow the candidate's name, if it fails to load where the source loads."""

    def failure(path: Path, level: Level) -> RunError | None:
        proto, folder = weightless_proto(path, allow_outside_weights=setup.options.allow_outside_weights)
        model = proto if runtime.capabilities.protos else path
        try:
            runtime.load(model, LoadOptions(level, weights=folder, any_opset=True))
        except RunError as error:
            return error
        return None

    for level, words in _LEVELS.items():
        if level in runtime.capabilities.levels and (error := failure(candidate, level)):
            if error.exhausted or isinstance(error, TooNewError) or failure(setup.source, level):
                return None
            return f"does not load{words}, though the other does: {error}"
    return None
