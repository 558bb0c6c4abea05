"""The worker's side of a check: it holds the source's runs, and answers for each candidate."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from onnxfold.errors import ModelError
from onnxfold.verification.baseline import Baseline
from onnxfold.verification.compare.candidate import Comparison
from onnxfold.verification.compare.loading import load_fault
from onnxfold.verification.messages import CheckSetup, Compare, FirstFeed, IfLost, MeasureRanges
from onnxfold.verification.probes.model import read_proto
from onnxfold.verification.reference import Reference
from onnxfold.verification.runtime import MisfitError, RunError, Runtime
from onnxfold.verification.verdict import Verdict


class Checker:
    """Making one runs the source. `announce` tells the parent what a crash would mean."""

    def __init__(self, setup: CheckSetup, announce: Callable[[IfLost], None]) -> None:
        np.seterr(all="ignore")
        self._setup, self._announce = setup, announce
        self._baseline: Baseline | None = None
        self._failure = RunError("it was not tried")
        self._runtime = runtime = Runtime(setup.options)
        try:
            if not setup.load_only:
                self._baseline = Baseline(setup, Reference(setup, runtime, announce), runtime)
        except RunError as error:
            self._failure = error

    def look_ahead(self) -> None:
        """Use the wait for the first candidate."""
        if self._baseline is not None:
            with suppress(RunError):  # A comparison meets it again, and reports it.
                self._baseline.look_ahead()

    def answer(self, request: Compare | FirstFeed | MeasureRanges) -> object:
        """Return what was asked for, or a verdict that says why there is none."""
        if isinstance(request, Compare):
            return self.compare(request.candidate)
        if self._baseline is None:
            return self._why_not("the model")
        return (
            self._baseline.reference.cases[0].feed
            if isinstance(request, FirstFeed)
            else self._baseline.ranges
        )

    def compare(self, path: Path) -> Verdict:
        setup = self._setup
        first, second = (
            ("the first model", "the second model") if setup.foreign else ("the source", "the result")
        )
        try:
            proto, config = read_proto(path, setup.options.allow_outside_weights)
        except ModelError as error:
            if setup.foreign:
                raise
            return Verdict("mismatch", f"the result cannot be read: {error}")
        if self._baseline is None:
            verdict = self._why_not(first)
        else:
            verdict = Comparison(self._baseline, path, second).verdict(proto, config)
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
