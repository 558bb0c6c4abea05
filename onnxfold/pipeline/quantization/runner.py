"""Run and time the exact model and its lossy forms."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from onnxfold.runtimes import Level, LoadOptions, Runtime, Values
from onnxfold.settings.options import CheckOptions
from onnxfold.tuples import NamedTuple
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.model import ModelUnderTest, ProbeSession, read_proto
from onnxfold.verification.probes.randomness import seed_like

_MOST_ROUNDS = 200


class Pace:
    """Tells the user what is going on, and how long it will take at the share of the processor had so far."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._activity, self._shown = show, "", 0.0
        self._started = time.monotonic(), time.process_time()
        self._end: float | None = None

    def begin(self, activity: str, work_left: float | None = None) -> None:
        """`work_left` is in seconds of processor time, up to the end of the search."""
        self._activity, self._shown = activity, 0.0
        if work_left is not None:
            self._end = time.process_time() + work_left
        self.tell()

    def tell(self) -> None:
        now, used = time.monotonic(), time.process_time()
        if now - self._shown > 0.5:
            self._shown, left = now, ""
            if self._end is not None:
                pace = (now - self._started[0]) / max(used - self._started[1], 0.01)
                left = f", about {max((self._end - used) * pace, 1):.0f} s left"
            self._show(f"quantizing: {self._activity}{left}")


class Race(NamedTuple):
    """A challenger's runs against a first model's, taken in turns."""

    speedup: float  # The median.
    assured: float  # Three turns in four showed at least this.
    seconds_saved: float


class Runner:
    """All models get the same random draws."""

    def __init__(self, runtime: Runtime, options: CheckOptions, pace: Pace) -> None:
        self.runtime, self._options, self._pace = runtime, options, pace
        self.draws = False  # The outputs depend on the draws, so that each run needs a new session.
        # Processor time leaves out the waits on a loaded machine. Windows counts it in steps of 16 ms.
        is_fine = runtime.provider == "CPUExecutionProvider" and sys.platform != "win32"
        self.clock = time.process_time if is_fine else time.perf_counter

    def model(self, path: Path) -> ModelUnderTest:
        return self._read(path)[0]

    def _read(self, path: Path) -> tuple[ModelUnderTest, str | None]:
        proto, folder = read_proto(path, allow_outside_weights=False)
        taps.pass_rare_types_as_floats(proto.graph)
        model = ModelUnderTest(proto, folder, self.runtime)
        seed_like(model.random_nodes, model.random_nodes, self._options.seed)
        return model, folder

    def load(self, path: Path, level: Level = "all", timed: bool = False) -> ProbeSession:
        """A timed session has one thread, whose time other work on the machine changes least."""
        model, folder = self._read(path)
        options = LoadOptions(level, threads=int(timed), timed=timed, weights=folder, any_opset=True)
        return ProbeSession(partial(self.runtime.load, model.proto, options), bool(model.random_nodes))

    def run(self, session: ProbeSession, feed: Values) -> Values:
        if self.draws:
            session.rewind()
        results = session.run(feed, list(session.outputs), self._options.check_timeout)
        self._pace.tell()
        return {name.removesuffix(taps.as_float("")): value for name, value in results.items()}

    def race(
        self, sessions: Sequence[ProbeSession], feeds: Sequence[Values], seconds: float, fewest: int
    ) -> list[Race]:
        """Time each of the later sessions against the first. Who goes first changes with each round."""
        times: list[list[float]] = [[] for _ in sessions]
        turns = list(zip(sessions, times, strict=True))
        started = self.clock()
        for done in range(_MOST_ROUNDS):
            for session, samples in turns:
                start = self.clock()
                session.run(feeds[done % len(feeds)], list(session.outputs))
                samples.append(max(self.clock() - start, 1e-9))
            turns.reverse()
            self._pace.tell()
            if done >= fewest and self.clock() - started > seconds:
                break
        races = []
        for samples in times[1:]:
            pairs = list(zip(times[0], samples, strict=True))[1:]  # The first round warms up.
            low, middle, _ = quantiles([first / other for first, other in pairs], method="inclusive")
            races.append(Race(middle, low, median(first - other for first, other in pairs)))
        return races
