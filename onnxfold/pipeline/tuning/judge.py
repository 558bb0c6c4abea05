"""The judge of speed. It objects once, with the fastest plan that also passes the check."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from onnxfold.pipeline.rollback import Rollback
from onnxfold.pipeline.runtime_judge import RuntimeJudge
from onnxfold.pipeline.search import Candidate, Replay
from onnxfold.pipeline.speed import Baseline
from onnxfold.pipeline.tuning.alternatives import NO_REWRITES, alternatives_for, settings_of
from onnxfold.pipeline.tuning.contest import Contest
from onnxfold.pipeline.tuning.entrants import Entrant, Entrants, UnfitError
from onnxfold.report.schema import ModelReport, Tuning
from onnxfold.rewrite import Plan
from onnxfold.settings.options import Options
from onnxfold.verification.speed import UntimedError


class Tuner:
    """It comes after the other judges, so it starts from a result that they accept."""

    def __init__(
        self,
        baseline: Baseline,
        rollback: Rollback | None,
        in_runtime: RuntimeJudge | None,
        replay: Replay,
        options: Options,
        report: ModelReport,
        progress: Callable[[str], None],
    ) -> None:
        self._baseline, self._replay = baseline, replay
        self._rollback, self._in_runtime = rollback, in_runtime
        self._options, self._report, self._progress = options, report, progress
        self._is_done = False
        self._passed: set[Path] = set()
        self._last_fault: str | None = None

    def __call__(self, default: Candidate) -> Plan | None:
        if self._is_done or not default.plan.passes:
            return None
        self._is_done, started = True, time.monotonic()
        self._progress("tuning")
        try:
            meter = self._baseline.meter
        except UntimedError:  # The timing of the result meets it again, and reports it.
            return None
        with ExitStack() as files, closing(meter):
            entrants = Entrants(default, self._replay, self._options, self._baseline.inputs, files)
            contest = Contest(entrants, meter, self._options, self._progress)
            alternatives = alternatives_for(default, self._options)
            contest.climb(alternatives)
            while (fault := self._first_fault(contest)) is not None:
                alternatives.remove(contest.step_down(*fault))
                contest.climb([each for each in alternatives if each not in contest.best.choice])
            with suppress(UnfitError, UntimedError):
                self._keep_up_with_source(contest, entrants)
        self._report["tuning"] = Tuning(
            config={"tune": False} | settings_of(contest.best.choice),
            trials=list(contest.trials.values()),
            seconds=round(time.monotonic() - started, 3),
        )
        return contest.best.plan if contest.best.choice else None

    def _first_fault(self, contest: Contest) -> tuple[int, str] | None:
        """If the best does worse in the check than the default, return the first rung that does, and why."""
        found = None
        for height in reversed(range(1, len(contest.ladder))):
            entrant = contest.ladder[height]
            if entrant.path in self._passed:
                break
            if self._last_fault is not None and contest.is_over:
                found = height, f"the time was up, and a faster choice had failed ({self._last_fault})"
            elif (reason := self._fault_of(entrant)) is None:
                self._passed.add(entrant.path)
                break
            else:
                found, self._last_fault = (height, reason), reason
        return found

    def _fault_of(self, entrant: Entrant) -> str | None:
        """Ask the other judges ahead, since they would fail the run where only an alternative must go."""
        self._progress("tuning: checking the fastest")
        if self._rollback is not None:
            verdict = self._rollback.preview(entrant.path, entrant.nbytes)
            if verdict.status not in ("verified", self._report["status"]):
                return f"{verdict.status}: {verdict.reason}"
        return self._in_runtime.preview(entrant.path, entrant.plan) if self._in_runtime else None

    def _keep_up_with_source(self, contest: Contest, entrants: Entrants) -> None:
        if self._options.only is not None or self._options.pipeline is not None:
            return  # The user chose these passes.
        self._progress("tuning: timing the source")
        best = contest.best
        if not self._baseline.speed_of(best.plan, best.path).loses:
            return
        if (bare := entrants.enter((NO_REWRITES,), unless=lambda graph: graph == best.graph)) is None:
            return
        speed = self._baseline.compare(best.path, bare.path)
        if speed.gains and self._fault_of(bare) is None:
            if len(contest.ladder) > 1:
                contest.step_down(1, "the source is faster still")
            contest.record(NO_REWRITES, "kept", "the rewrites made the model slower", speed)
            contest.ladder.append(bare)
