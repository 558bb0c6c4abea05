"""Time a result against its source, for the report, `--tune` and `--min-speedup`."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from onnxfold.errors import OptionError, UnverifiedError
from onnxfold.io import ModelSource
from onnxfold.pipeline.checking import as_file, temporary_file
from onnxfold.pipeline.fitting import only_edits
from onnxfold.pipeline.gates import budget_unmet
from onnxfold.pipeline.search import Candidate, Replay
from onnxfold.report.schema import ModelReport, SpeedReport
from onnxfold.report.speed import against_source
from onnxfold.rewrite import Plan
from onnxfold.runtimes.catalog import is_installed
from onnxfold.settings.options import CheckOptions, Options
from onnxfold.verification import Check
from onnxfold.verification.check import Sample
from onnxfold.verification.profile import Profile
from onnxfold.verification.speed import Speed, Speedometer, UntimedError

_NODES_REPORTED = 50
_SLOW_SECONDS = 0.1
_NO_LOSS = 0.98


class Baseline:
    """The source as the timing sees it: after the edits, so that it takes the same inputs as a result.

    A context manager. Nothing is loaded or run until it is needed.
    """

    def __init__(
        self,
        source: ModelSource,
        replay: Replay,
        plan: Plan,
        options: Options,
        check: Check | None,
        inputs: CheckOptions,
    ) -> None:
        self._source, self._replay, self._options = source, replay, options
        self._edits = only_edits(plan)
        self._check = None if self._edits.passes else check
        at_home = plan.target.run_in if plan.target.run_in and is_installed(plan.target.run_in) else None
        self.inputs = self._timed = replace(inputs, runtime=options.runtime or at_home)
        self._resources = ExitStack()
        self._measured: tuple[Plan, Speed | UntimedError] | None = None
        self._is_late = False  # Whether the last timing ran out of time.

    def __enter__(self) -> Baseline:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @cached_property
    def path(self) -> Path:
        if not self._edits.passes:
            return self._resources.enter_context(as_file(self._source))
        edited, _ = self._replay.rewrite(self._edits)
        return self._resources.enter_context(temporary_file(edited))

    @cached_property
    def meter(self) -> Speedometer:
        """Raises UntimedError if the source does not run."""
        try:
            samples = self._check.source_samples() if self._check else self._own_samples()
        except UnverifiedError as error:
            raise UntimedError(str(error)) from None
        meter = Speedometer(self._timed, samples, self._options.threads)
        return self._resources.enter_context(closing(meter))

    def _own_samples(self) -> list[Sample]:
        path = self.path
        try:
            with Check(path, self._timed) as check:
                return check.source_samples()
        except OptionError:
            if not self._edits.passes:
                raise
        self._timed = replace(self._timed, data=None, test_shape={})  # The user's inputs fit no more.
        with Check(path, self._timed) as check:
            return check.source_samples()

    @property
    def has_users_sizes(self) -> bool:
        return self._timed.data is not None or bool(self._timed.test_shape)

    def speed_of(self, plan: Plan, path: Path) -> Speed:
        """Raises UntimedError."""
        if self._measured is None or self._measured[0]._replace(ranges={}) != plan._replace(ranges={}):
            try:
                self._measured = plan, self.compare(self.path, path)
            except UntimedError as error:  # It may have taken all of its time limit.
                self._measured = plan, error
        if isinstance(self._measured[1], UntimedError):
            raise self._measured[1]
        return self._measured[1]

    def compare(self, first: Path, second: Path) -> Speed:
        """No race starts after `--tune-seconds`, unless a gate depends on it. Raises UntimedError."""
        options, meter = self._options, self.meter
        deadline = time.monotonic() + options.tune_seconds

        def goes_on(so_far: Speed) -> bool:
            self._is_late = options.min_speedup is None and time.monotonic() > deadline
            return not self._is_late and self._is_open(so_far)

        return meter.compare(first, second, options.check_timeout, goes_on)

    def _is_open(self, so_far: Speed) -> bool:
        """`--quantize` has many races to run, so one is enough for a slow model that does not lose it."""
        is_brief = self._options.quantize and self._options.min_speedup is None
        return not is_brief or so_far.races[0].seconds[0] < _SLOW_SECONDS or so_far.speedup < _NO_LOSS

    def report_on(self, result: Candidate) -> SpeedReport:
        """Raises UntimedError."""
        path = result.staged().path
        try:
            speed = self.speed_of(result.plan, path)
            before, after = (None, None) if self._is_late else map(self._profile, (self.path, path))
        finally:
            self._resources.close()  # Windows cannot replace files that the worker has mapped.
        race = sorted(speed.races, key=lambda each: each.speedup)[len(speed.races) // 2]
        return SpeedReport(
            speedup=speed.speedup,
            noise=speed.noise if len(speed.races) > 1 else None,
            seconds_before=race.seconds[0],
            seconds_after=race.seconds[0] / speed.speedup,
            runtime=race.runtime,
            threads=self._options.threads,
            clock=race.clock,
            inputs=[
                {name: list(getattr(v, "shape", ())) for name, v in s.feed.items()}
                for s in self.meter.samples
            ],
            profile_before=before,
            profile_after=after,
        )

    def _profile(self, path: Path) -> Profile | None:
        """A profile that fails does not take back the times."""
        try:
            profile = self.meter.profile(path, self._options.check_timeout)
        except UntimedError:
            return None
        return profile and profile | {"nodes": profile["nodes"][:_NODES_REPORTED]}


def enforce_speedup(
    result: Candidate,
    baseline: Baseline,
    options: Options,
    report: ModelReport,
    progress: Callable[[str], None],
) -> None:
    """Record the result's speed, and hold it to `--min-speedup`."""
    progress("timing")
    least = options.min_speedup
    try:
        speed = report["speed"] = baseline.report_on(result)
    except UntimedError as error:
        if least is not None:
            budget_unmet(
                "min-speedup", f"--min-speedup cannot be shown, as nothing was timed: {error}", report
            )
        report["warnings"].append(f"--tune could not time the result against the source: {error}")
        return
    is_open = any(value.static_shape is None and value.stored is None for value in result.model.graph.inputs)
    if is_open and not baseline.has_users_sizes:
        report["notes"].append(
            "Dynamic dims were timed at small sizes: --data or --test-shape give your own."
        )
    if least is not None and speed["speedup"] < least:
        found = f"the result runs {against_source(speed)}"
        budget_unmet("min-speedup", f"{found}, and --min-speedup asks for {least:g}x", report)
