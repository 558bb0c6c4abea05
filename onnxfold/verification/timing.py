"""Time models in a worker. They take turns, so that a machine's changing load falls on all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from onnxfold.errors import ModelError, OptionError, UnverifiedError
from onnxfold.runtimes import Level, LoadOptions, RunError, Runtime, Session, Values
from onnxfold.settings.options import CheckOptions
from onnxfold.verification.check import Check
from onnxfold.worker import Worker, WorkerLostError

_WARM_UP_RUNS = 2
_FEWEST_RUNS = 5
_MOST_RUNS = 20_000


class TimingOptions(NamedTuple):
    runs: int | None = None  # None: as many as fit into `seconds`.
    seconds: float = 3.0
    loads: int = 3
    threads: int = 0  # 0 leaves it to the runtime.
    level: Level = "all"


def time_models(
    paths: Sequence[Path], options: CheckOptions, timing: TimingOptions, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Return plain data, in seconds. `speedup` is the first model's time over the second's, turn by turn."""
    progress("choosing inputs")
    try:
        with closing(Worker(f"{__name__}:stopwatch", options, "the timing")) as worker:
            with Check(paths[0], options, foreign=True) as check:
                try:
                    feed = check.source_feed()
                except UnverifiedError as error:
                    raise ModelError(f"{paths[0]}: cannot be timed: {error}") from None
            result: dict[str, Any] = worker.ask("time", paths, feed, timing, on_note=progress)
    except WorkerLostError as lost:
        raise ModelError(f"{' and '.join(map(str, paths))}: cannot be timed: {lost}") from None
    return result


def stopwatch(options: CheckOptions, progress: Callable[[str], None]) -> Stopwatch:
    from onnxfold.runtimes.ort import OnnxRuntime

    return Stopwatch(OnnxRuntime(options.provider, options.custom_ops), options, progress)


class Stopwatch:
    """The worker's side. It may be asked any number of times."""

    def __init__(self, runtime: Runtime, options: CheckOptions, progress: Callable[[str], None]) -> None:
        self._runtime, self._options, self._progress = runtime, options, progress

    def time(self, paths: Sequence[Path], feed: Values, timing: TimingOptions) -> dict[str, Any]:
        from onnxfold.io import weightless_proto

        runtime = self._runtime
        if timing.level not in runtime.capabilities.levels:
            raise OptionError(f"{runtime.name} has no optimization level {timing.level!r}.")
        for path in paths:  # Our own reader says better what is wrong with a file.
            weightless_proto(path, allow_outside_weights=self._options.allow_outside_weights)
        sessions: dict[int, Session] = {}

        def load(index: int) -> None:
            with self._blaming(paths[index], "load it"):
                sessions[index] = runtime.load(paths[index], LoadOptions(timing.level, timing.threads, True))

        def is_enough(done: int, spent: float) -> bool:
            if timing.runs is not None:
                return done >= timing.runs
            return done >= _MOST_RUNS or (done >= _FEWEST_RUNS and spent >= timing.seconds)

        self._progress("loading")
        loaders = [partial(load, index) for index in range(len(paths))]
        loads = _take_turns(loaders, lambda done, _: done >= timing.loads, before_round=sessions.clear)
        self._progress("running")
        runs = _take_turns([self._warmed(path, sessions[i], feed) for i, path in enumerate(paths)], is_enough)
        return {
            runtime.name: runtime.version,
            "provider": runtime.provider,
            "level": timing.level,
            "threads": timing.threads or None,
            "inputs": {name: list(v.shape) if hasattr(v, "shape") else None for name, v in feed.items()},
            "models": [
                {"source": str(path), "load": spread(load_times), "run": spread(run_times)}
                for path, load_times, run_times in zip(paths, loads, runs, strict=True)
            ],
            "speedup": {"load": _speedup(*loads), "run": _speedup(*runs)} if len(paths) == 2 else None,
        }

    def _warmed(self, path: Path, session: Session, feed: Values) -> Callable[[], object]:
        run = partial(session.run, {n: feed[n] for n in session.inputs if feed.get(n) is not None}, None)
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
) -> list[list[float]]:
    """Return each action's times. Who goes first alternates, since the second finds the caches warm."""
    times: list[list[float]] = [[] for _ in actions]
    turns = list(zip(actions, times, strict=True))
    started = time.perf_counter()
    for done in count(1):
        before_round()
        for action, samples in turns:
            start = time.perf_counter()
            action()
            samples.append(max(time.perf_counter() - start, 1e-9))
        turns.reverse()
        if is_enough(done, time.perf_counter() - started):
            break
    return times
