"""Time models in a worker. They take turns, so that a machine's changing load falls on all alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from onnxfold.errors import ModelError, OptionError, UnverifiedError
from onnxfold.runtimes import (
    CPU,
    Level,
    LoadOptions,
    NotInstalledError,
    Profiler,
    RunError,
    Runtime,
    Session,
    Usage,
    Values,
)
from onnxfold.runtimes.catalog import REFERENCE, open_runtime
from onnxfold.settings.options import CheckOptions
from onnxfold.tuples import NamedTuple
from onnxfold.verification.check import Check, Sample
from onnxfold.verification.placement import Placement, find_placement
from onnxfold.verification.profile import Profile, summarize
from onnxfold.worker import Worker, WorkerLostError

_WARM_UP_RUNS = 2
_FEWEST_RUNS = 5
_MOST_RUNS = 20_000
_FEWEST_ROUNDS = 3  # Of a race, and runs of a profile. One less will do for a model that takes seconds.
_SLOW_SECONDS = 2.0
_MOST_PROFILED_RUNS = 30
_COARSEST_TICK = 2e-5


class TimingOptions(NamedTuple):
    runs: int | None = None  # None: as many as fit into `seconds`.
    seconds: float = 3.0
    loads: int = 3
    threads: int = 0  # 0 leaves it to the runtime.
    level: Level = "all"
    profile: bool = False


class Race(NamedTuple):
    """Two models on new sessions."""

    speedup: float  # The second's speed over the first's.
    seconds: Sequence[float]  # The best time of each for one sample, on average.
    drifts: Sequence[float]  # How far the outputs of each lie from those of the samples.
    runtime: str
    clock: str


def time_models(
    paths: Sequence[Path], options: CheckOptions, timing: TimingOptions, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Return plain data, in seconds. `speedup` is the first model's time over the second's, turn by turn."""
    progress("choosing inputs")
    try:
        with closing(timing_worker(options)) as worker:
            with Check(paths[0], options, foreign=True) as check:
                try:
                    feed = check.source_feed()
                except UnverifiedError as error:
                    raise ModelError(f"{paths[0]}: cannot be timed: {error}") from None
            result: dict[str, Any] = worker.ask("time", paths, feed, timing, on_note=progress)
    except WorkerLostError as lost:
        raise ModelError(f"{' and '.join(map(str, paths))}: cannot be timed: {lost}") from None
    return result


def timing_worker(options: CheckOptions) -> Worker:
    if options.runtime in (None, REFERENCE):
        return Worker(f"{__name__}:stopwatch", options, "the timing")
    return _ConvertingWorker(options)


class _ConvertingWorker(Worker):
    """Owns the folder that another runtime's converter writes to."""

    def __init__(self, options: CheckOptions) -> None:
        from onnxfold.io import scratch_folder

        with ExitStack() as files:
            setup = options, files.enter_context(scratch_folder())
            super().__init__(f"{__name__}:stopwatch_elsewhere", setup, "the timing", writes=True)
            self._files = files.pop_all()

    def close(self) -> None:
        with self._files:
            super().close()


def stopwatch_elsewhere(setup: tuple[CheckOptions, Path], progress: Callable[[str], None]) -> Stopwatch:
    from onnxfold.runtimes.isolated import silence

    silence()
    options, scratch = setup
    try:
        return Stopwatch(open_runtime(str(options.runtime), scratch), options, progress)
    except NotInstalledError as error:
        raise ModelError(f"nothing can be timed in {options.runtime}: {error}") from None


def stopwatch(options: CheckOptions, progress: Callable[[str], None]) -> Stopwatch:
    from onnxfold.runtimes.ort import OnnxRuntime

    return Stopwatch(OnnxRuntime.chosen_by(options), options, progress)


class Stopwatch:
    """The worker's side. It may be asked any number of times."""

    def __init__(self, runtime: Runtime, options: CheckOptions, progress: Callable[[str], None]) -> None:
        self._runtime, self._options, self._progress = runtime, options, progress
        self._credited: str | None = None

    def time(self, paths: Sequence[Path], feed: Values, timing: TimingOptions) -> dict[str, Any]:
        from onnxfold.io import weightless_proto

        runtime = self._runtime
        if timing.level not in runtime.capabilities.levels:
            raise OptionError(f"{runtime.name} has no optimization level {timing.level!r}.")
        if timing.profile and not isinstance(runtime, Profiler):
            raise OptionError(f"{runtime.name} has no profiler that --profile could use.")
        for path in paths:  # Our own reader says better what is wrong with a file.
            weightless_proto(path, allow_outside_weights=self._options.allow_outside_weights)
        sessions: dict[int, Session] = {}
        usages = [self._usage(path, [feed]) for path in paths]

        def load(index: int) -> None:
            sessions[index] = self._load(paths[index], usages[index], timing)

        def is_enough(done: int, spent: float) -> bool:
            if timing.runs is not None:
                return done >= timing.runs
            return done >= _MOST_RUNS or (done >= _FEWEST_RUNS and spent >= timing.seconds)

        self._progress("loading")
        loaders = [partial(load, index) for index in range(len(paths))]
        loads = _take_turns(loaders, lambda done, _: done >= timing.loads, before_round=sessions.clear)
        self._progress("running")
        runs = _take_turns([self._warmed(path, sessions[i], feed) for i, path in enumerate(paths)], is_enough)
        sessions.clear()
        profiles = [self.profile(path, feed, timing) if timing.profile else None for path in paths]
        placements = [self._placement(path, feed, timing) for path in paths]
        return {
            "runtime": runtime.name,
            runtime.name: runtime.version,
            "provider": runtime.provider if any(p is None or p.nodes for p in placements) else CPU,
            "level": timing.level,
            "threads": timing.threads or None,
            "inputs": {name: list(v.shape) if hasattr(v, "shape") else None for name, v in feed.items()},
            "models": [
                {
                    "source": str(path),
                    "load": spread(load_times),
                    "run": spread(run_times),
                    "profile": profile,
                    "placement": placement and placement.to_json(),
                }
                for path, load_times, run_times, profile, placement in zip(
                    paths, loads, runs, profiles, placements, strict=True
                )
            ],
            "speedup": {"load": _speedup(*loads), "run": _speedup(*runs)} if len(paths) == 2 else None,
        }

    def race(self, paths: Sequence[Path], samples: Sequence[Sample], timing: TimingOptions) -> Race:
        """A round runs each sample once."""
        runtime, feeds = self._runtime, [sample.feed for sample in samples]
        outputs: list[list[Values]] = [[] for _ in paths]

        def round_of(index: int) -> Callable[[], None]:
            session = self._load(paths[index], self._usage(paths[index], feeds), timing, takes_turns=True)
            runs = [_runner(session, feed) for feed in feeds]

            def run_all() -> None:
                results = [run() for run in runs]
                outputs[index] = outputs[index] or results

            return run_all

        # One thread's processor time leaves out the waits that other programs cause.
        is_processor = (
            timing.threads == 1 and "cpu" in runtime.provider.lower() and _has_fine_processor_clock()
        )
        # The second may take more memory while it loads, and the first can then reuse that.
        actions = [round_of(index) for index in (1, 0)][::-1]
        with self._blaming(paths[-1], "run it"):
            first, second = _take_turns(
                actions, partial(_has_had, timing.seconds), clock=time.process_time if is_processor else None
            )
        # The best times suffer from a rare quiet moment, and the turns from a short burst of load.
        speedup = math.sqrt(min(first) / min(second) * _speedup(first[1:], second[1:])["median"])
        return Race(
            speedup,
            seconds=[min(times) / len(samples) for times in (first, second)],
            drifts=[max(map(_drift, samples, results)) for results in outputs],
            runtime=f"{runtime.name} {runtime.version} ({self._ran_on(paths[-1], feeds[0], timing)})",
            clock="processor" if is_processor else "wall",
        )

    def profile(self, path: Path, feed: Values, timing: TimingOptions) -> Profile | None:
        """Return None if the runtime has no profiler."""
        if not isinstance(self._runtime, Profiler):
            return None

        def feeds() -> Iterator[Values]:
            started = time.perf_counter()
            for done in range(_MOST_PROFILED_RUNS):
                if _has_had(min(timing.seconds, 1), done, time.perf_counter() - started):
                    break
                yield feed

        options = LoadOptions(timing.level, timing.threads, True, takes_turns=True)
        with self._blaming(path, "profile it"):
            return summarize(self._runtime.profile(path, options, feeds()))

    def _ran_on(self, path: Path, feed: Values, timing: TimingOptions) -> str:
        """The models of all races are much alike, so one trace will do."""
        if self._credited is None:
            placement = self._placement(path, feed, timing)
            self._credited = placement.ran_on if placement else self._runtime.provider
        return self._credited

    def _placement(self, path: Path, feed: Values, timing: TimingOptions) -> Placement | None:
        with self._blaming(path, "trace it"):
            options = LoadOptions(timing.level, timing.threads, timed=True)
            return find_placement(self._runtime, path, [feed], options)

    def _load(self, path: Path, usage: Usage, timing: TimingOptions, takes_turns: bool = False) -> Session:
        options = LoadOptions(timing.level, timing.threads, True, takes_turns=takes_turns, usage=usage)
        with self._blaming(path, "load it"):
            return self._runtime.load(path, options)

    def _usage(self, path: Path, feeds: Sequence[Values]) -> Usage:
        if self._runtime.capabilities.protos:
            return Usage()
        from onnxfold.verification.elsewhere.pieces import usage_of_file

        return usage_of_file(path, feeds, self._options.allow_outside_weights)

    def _warmed(self, path: Path, session: Session, feed: Values) -> Callable[[], object]:
        run = _runner(session, feed)
        with self._blaming(path, "run it on the first model's inputs (--test-shape or --data give others)"):
            for _ in range(_WARM_UP_RUNS):
                run()
        return run

    @contextmanager
    def _blaming(self, path: Path, action: str) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            raise ModelError(f"{path}: {self._runtime.name} cannot {action}: {error}") from None


def _runner(session: Session, feed: Values) -> Callable[[], Values]:
    return partial(session.run, {n: feed[n] for n in session.inputs if feed.get(n) is not None}, None)


def _has_had(seconds: float, done: int, spent: float) -> bool:
    fewest = _FEWEST_ROUNDS - (spent > _SLOW_SECONDS)
    return done >= _MOST_RUNS or (done >= fewest and spent >= seconds)


def _has_fine_processor_clock() -> bool:
    """On Windows it moves every 16 ms, whatever resolution it claims."""
    ticks = []
    for _ in range(3):
        start = time.process_time()
        while (now := time.process_time()) == start:
            pass
        ticks.append(now - start)
    return min(ticks) <= _COARSEST_TICK


def _drift(sample: Sample, got: Values) -> float:
    """Return the largest relative L2 distance of a float output, where the sample's is finite."""
    import numpy as np

    distances = [0.0]
    for name, want in sample.outputs.items():
        if isinstance(want, np.ndarray) and want.dtype.kind == "f" and name in got:
            if np.size(got[name]) != want.size:
                return math.inf
            finite = np.isfinite(want)
            ours, theirs = np.reshape(got[name], want.shape)[finite], want[finite].astype(np.float64)
            distance = float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
            distances.append(math.inf if math.isnan(distance) else distance)
    return max(distances)


def spread(samples: Sequence[float]) -> dict[str, float]:
    """`low` and `high` are the quartiles: half of the samples lie between them."""
    low, median, high = (
        statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [samples[0]] * 3
    )
    return {"median": median, "low": low, "high": high, "min": min(samples), "count": len(samples)}


def _speedup(first: Sequence[float], second: Sequence[float]) -> dict[str, float]:
    return spread([a / b for a, b in zip(first, second, strict=True)])


def _take_turns(
    actions: Sequence[Callable[[], object]],
    is_enough: Callable[[int, float], bool],
    before_round: Callable[[], None] = lambda: None,
    clock: Callable[[], float] | None = None,
) -> list[list[float]]:
    """Return each action's times. Who goes first alternates, since the second finds the caches warm."""
    times: list[list[float]] = [[] for _ in actions]
    turns = list(zip(actions, times, strict=True))
    started, now = time.perf_counter(), clock or time.perf_counter
    for done in count(1):
        before_round()
        for action, samples in turns:
            start = now()
            action()
            samples.append(max(now() - start, 1e-9))
        turns.reverse()
        if is_enough(done, time.perf_counter() - started):
            break
    return times
