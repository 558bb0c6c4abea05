"""The worker's side of a check: it holds the source's runs, and answers for each candidate."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from onnxfold.errors import ModelError, UnverifiedError
from onnxfold.runtimes import RunError, Values
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification.compare.candidate import Comparison
from onnxfold.verification.compare.loading import load_fault
from onnxfold.verification.inputs.search import MisfitError
from onnxfold.verification.messages import CheckSetup, IfLost
from onnxfold.verification.probes.model import read_proto
from onnxfold.verification.reference import Reference
from onnxfold.verification.verdict import Verdict


class Checker:
    """Making one runs the source. `announce` tells the parent what a crash would mean."""

    def __init__(self, setup: CheckSetup, announce: Callable[[IfLost], None]) -> None:
        np.seterr(all="ignore")
        self._setup = setup
        self._reference: Reference | None = None
        self._failure = RunError("it was not tried")
        self._runtime = OnnxRuntime(setup.options.provider, setup.options.custom_ops)
        try:
            if not setup.load_only:
                self._reference = Reference(setup, self._runtime, announce)
        except RunError as error:
            self._failure = error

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

    def compare(self, path: Path) -> Verdict:
        setup = self._setup
        first, second = (
            ("the first model", "the second model") if setup.foreign else ("the source", "the result")
        )
        try:
            proto, folder = read_proto(path, setup.options.allow_outside_weights)
        except ModelError as error:
            if setup.foreign:
                raise
            return Verdict("mismatch", f"the result cannot be read: {error}")
        if self._reference is None:
            verdict = self._why_not(first)
        else:
            verdict = Comparison(self._reference, path, second).verdict(proto, folder)
        if verdict.status == "unverified" and (fault := load_fault(setup, self._runtime, path)):
            return Verdict("mismatch", f"{second} {fault}")
        return verdict

    def _why_not(self, source: str) -> Verdict:
        error = self._failure
        if error.node is None and not isinstance(error, MisfitError):
            reason = f"onnxruntime cannot run {source}: {error}"
            return Verdict("unverified", reason, cut_short=error.exhausted)
        advice = "ran on none of the inputs tried, so give --data or --test-shape"
        return Verdict("unverified", f"{source} {advice}; it stops at {error}")
