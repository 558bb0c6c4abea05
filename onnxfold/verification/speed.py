"""Tell which of two models is faster, and how sure that is."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from onnxfold.errors import ModelError
from onnxfold.settings.options import CheckOptions
from onnxfold.tuples import NamedTuple
from onnxfold.verification.check import Sample
from onnxfold.verification.profile import Profile
from onnxfold.verification.timing import Race, TimingOptions, timing_worker
from onnxfold.worker import Worker, WorkerLostError

RACES = 3  # Two sessions of one model differ by where their memory lies, so each race loads anew.
MOST_RACES = 5  # For a gain that the first ones leave in doubt.
_RACE_SECONDS = 0.25
_SINGLE_RACE_NOISE = 0.05
_LEAST_GAIN = 0.02  # Less is not worth a stranger graph, even where it can be measured.


class UntimedError(Exception):
    """A model did not load or run, or not in time."""


class Speed(NamedTuple):
    """The second model's speed over the first's."""

    races: Sequence[Race]

    @property
    def speedup(self) -> float:
        return statistics.median(race.speedup for race in self.races)

    @property
    def _ratios(self) -> list[float]:
        """Given enough races, those at the ends are taken for outliers."""
        ratios = sorted(race.speedup for race in self.races)
        return ratios[1:-1] if len(ratios) >= MOST_RACES else ratios

    @property
    def noise(self) -> float:
        """How far the races lie from their middle, as a share of the speed-up."""
        return (self._ratios[-1] - self._ratios[0]) / 2 / self.speedup

    @property
    def wins(self) -> bool:
        least = min(self._ratios[0], self.speedup * (1 - self.noise))
        return len(self.races) >= RACES and least > 1 + _LEAST_GAIN

    @property
    def gains(self) -> bool:
        """Unlike `wins`, it asks for no number of races."""
        return self.speedup > 1 + _LEAST_GAIN

    @property
    def may_yet_win(self) -> bool:
        setbacks = sum(race.speedup <= 1 + _LEAST_GAIN for race in self.races)
        return not self.wins and setbacks < min(len(self.races), 2)

    @property
    def loses(self) -> bool:
        doubt = min(self.noise, _LEAST_GAIN) if len(self.races) > 1 else _SINGLE_RACE_NOISE
        return self.speedup + doubt < 1 - _LEAST_GAIN / 2


class Speedometer:
    """Times files on the same samples, in a worker that starts anew after a crash. It must be closed.

    Each method raises UntimedError.
    """

    def __init__(self, options: CheckOptions, samples: Sequence[Sample], threads: int) -> None:
        self._options, self.samples = options, samples
        self._timing = TimingOptions(seconds=_RACE_SECONDS, threads=threads)
        self._worker: Worker | None = None

    def compare(
        self,
        first: Path,
        second: Path,
        seconds: float,
        goes_on: Callable[[Speed], bool] = lambda _: True,
        most: int = RACES,
    ) -> Speed:
        """Race the two within this time, for as long as the outcome is open."""
        deadline, races = time.monotonic() + seconds, list[Race]()
        while len(races) < most and (not races or goes_on(Speed(races))):
            races.append(
                self._ask("race", [first, second], self.samples, seconds=deadline - time.monotonic())
            )
        return Speed(races)

    def profile(self, path: Path, seconds: float) -> Profile | None:
        """None where the runtime has no profiler."""
        return cast("Profile | None", self._ask("profile", path, self.samples[0].feed, seconds=seconds))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _ask(self, *call: Any, seconds: float) -> Any:
        try:
            self._worker = self._worker or timing_worker(self._options)
            return self._worker.ask(*call, self._timing, seconds=seconds)
        except WorkerLostError as lost:
            self.close()
            raise UntimedError(str(lost)) from None
        except ModelError as error:
            raise UntimedError(str(error).split(": ", 1)[-1]) from None  # The path is a temporary one.
