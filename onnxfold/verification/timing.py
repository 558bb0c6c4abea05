"""Time models in onnxruntime. They take turns, so that a machine's changing load falls on all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from onnxfold.errors import ModelError, OptionError, UnverifiedError
from onnxfold.io import weightless_proto
from onnxfold.runtimes.ort import onnxruntime as ort
from onnxfold.verification.check import Check
from onnxfold.verification.options import CheckOptions
from onnxfold.verification.runtime import CPU, RunError, provider_named

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_WARM_UP_RUNS = 2
_FEWEST_RUNS = 5
_MOST_RUNS = 20_000


@dataclass(frozen=True)
class TimingOptions:
    runs: int | None = None  # None: as many as fit into `seconds`.
    seconds: float = 3.0
    loads: int = 3
    threads: int = 0  # 0 leaves it to onnxruntime.
    level: str = "all"


def time_models(
    paths: Sequence[Path], options: CheckOptions, timing: TimingOptions, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Return plain data, in seconds. `speedup` is the first model's time over the second's, turn by turn."""
    ort.set_default_logger_severity(4)
    provider = provider_named(options.provider or CPU)
    for path in paths:  # Our own reader says better what is wrong with a file.
        weightless_proto(path, allow_outside_weights=options.allow_outside_weights)
    progress("choosing inputs")
    feed = _feed_for(paths[0], options)
    sessions: dict[int, Any] = {}

    def load(index: int) -> None:
        sessions[index] = _session(paths[index], provider, options, timing)

    progress("loading")
    loaders = [partial(load, index) for index in range(len(paths))]
    loads = _take_turns(loaders, lambda done, _: done >= timing.loads, before_round=sessions.clear)
    progress("running")
    runners = [_runner(path, sessions[index], feed) for index, path in enumerate(paths)]

    def is_enough(done: int, spent: float) -> bool:
        if timing.runs is not None:
            return done >= timing.runs
        return done >= _MOST_RUNS or (done >= _FEWEST_RUNS and spent >= timing.seconds)

    runs = _take_turns(runners, is_enough)
    return {
        "onnxruntime": ort.__version__,
        "provider": provider,
        "level": timing.level,
        "threads": timing.threads or None,
        "inputs": {
            name: list(value.shape) if hasattr(value, "shape") else None for name, value in feed.items()
        },
        "models": [
            {"source": str(path), "load": spread(load_times), "run": spread(run_times)}
            for path, load_times, run_times in zip(paths, loads, runs, strict=True)
        ],
        "speedup": {"load": _speedup(*loads), "run": _speedup(*runs)} if len(paths) == 2 else None,
    }


def spread(samples: Sequence[float]) -> dict[str, float]:
    """`low` and `high` are the quartiles: half of the samples lie between them."""
    low, median, high = (
        statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [samples[0]] * 3
    )
    return {"median": median, "low": low, "high": high, "min": min(samples), "count": len(samples)}


def _speedup(first: Sequence[float], second: Sequence[float]) -> dict[str, float]:
    return spread([a / b for a, b in zip(first, second, strict=True)])


def _feed_for(path: Path, options: CheckOptions) -> Mapping[str, Any]:
    with Check(path, options, foreign=True) as check:
        try:
            return check.source_feed()
        except UnverifiedError as error:
            raise ModelError(f"{path}: cannot be timed: {error}") from None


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


def _session(path: Path, provider: str, options: CheckOptions, timing: TimingOptions) -> Any:
    settings = ort.SessionOptions()
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[timing.level])
    settings.intra_op_num_threads = timing.threads
    settings.log_severity_level = 4
    # Else one session's idle threads would spin on the cores that the other is being timed on.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    with _blaming(path, "load it"):
        for library in options.custom_ops:
            settings.register_custom_ops_library(str(library.absolute()))
        session = ort.InferenceSession(str(path), settings, providers=[provider], enable_fallback=0)
    if provider not in session.get_providers():
        raise OptionError(f"{provider} is installed but did not start; check its drivers")
    return session


def _runner(path: Path, session: Any, feed: Mapping[str, Any]) -> Callable[[], object]:
    taken = {spec.name: feed[spec.name] for spec in session.get_inputs() if feed.get(spec.name) is not None}
    run = partial(session.run, None, taken)
    with _blaming(path, "run it on the first model's inputs (--test-shape or --data give others)"):
        for _ in range(_WARM_UP_RUNS):
            run()
    return run


@contextmanager
def _blaming(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class.
        raise ModelError(f"{path}: onnxruntime cannot {action}: {RunError(str(error))}") from None
