"""Climb from the default result: each alternative races the best so far, and joins it if it wins."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from onnxfold.ops.traits import DEQUANTIZE, QUANTIZE
from onnxfold.pipeline.quantization.knapsack import Totals
from onnxfold.pipeline.tuning.alternatives import Alternative
from onnxfold.pipeline.tuning.entrants import Entrant, Entrants, Outline, UnfitError
from onnxfold.report.schema import Trial
from onnxfold.settings.options import Options
from onnxfold.verification.profile import Profile
from onnxfold.verification.speed import MOST_RACES, RACES, Speed, Speedometer, UntimedError

_LEAST_SHARE = 0.08  # Of the time, in the kernels that an alternative can speed up.
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_MOST_IN_PRODUCTS = 0.85  # Above this share, the rest cannot gain more than the noise.
_LEAST_REPLACED = 0.03  # Of the time, in the operators that it turns out to replace.
_CLOSE = 0.97  # A loser that was this fast may win beside a later winner.
# A runtime's kernels, such as 8-bit ones that saturate, may move the outputs only about as far as before.
_DRIFT_FACTOR, _DRIFT_SLACK = 1.5, 0.01


class Contest:
    """`ladder` is the default result, and then each that beat the one before it."""

    def __init__(
        self, entrants: Entrants, meter: Speedometer, options: Options, progress: Callable[[str], None]
    ) -> None:
        seconds, self._options = options.tune_seconds, options
        self._entrants, self._meter, self._progress = entrants, meter, progress
        self._deadline = time.monotonic() + seconds
        self._overtime = seconds  # For the last trial, since one that is cut off has wasted its time.
        self.ladder = [entrants.default]
        self.trials: dict[str, Trial] = {}  # The latest of each alternative.
        self._profile: tuple[Entrant, Profile | None] | None = None

    @property
    def best(self) -> Entrant:
        return self.ladder[-1]

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def is_over(self) -> bool:
        return self._left <= -self._overtime

    def climb(self, alternatives: Sequence[Alternative]) -> None:
        """Go round until each alternative has met the best, or lost clearly, or the time is up."""
        waiting, passed_over = list(alternatives), list[Alternative]()
        raced = {self.best.graph}
        while waiting:
            alternative = waiting.pop(0)
            if self._left <= 0:
                if alternative.label not in self.trials:
                    self.record(alternative, "untried", "the time was up")
            elif not self._can_matter(alternative):
                passed_over.append(alternative)
            elif (speed := self._try(alternative, raced)) is None:
                continue
            elif self.best.choice[-1:] == (alternative,):
                waiting, passed_over = waiting + passed_over, []
            elif speed.speedup > _CLOSE:
                passed_over.append(alternative)

    def step_down(self, height: int, reason: str) -> Alternative:
        """Take back the win that led to this rung, and all later ones. Return the winner."""
        for entrant in self.ladder[height:]:
            del self.trials[entrant.choice[-1].label]
        guilty = self.ladder[height].choice[-1]
        self.record(guilty, "refused", reason)
        del self.ladder[height:]
        return guilty

    def record(
        self, alternative: Alternative, outcome: str, reason: str = "", speed: Speed | None = None
    ) -> None:
        self.trials[alternative.label] = Trial(
            alternative=alternative.label,
            outcome=outcome,
            speedup=speed and speed.speedup,
            noise=speed.noise if speed and len(speed.races) > 1 else None,
            reason=reason,
        )

    def _can_matter(self, alternative: Alternative) -> bool:
        if alternative.keeps_products:
            return self._share_of(_PRODUCTS, unknown=0) <= _MOST_IN_PRODUCTS
        return not alternative.speeds_up or self._share_of(alternative.speeds_up) >= _LEAST_SHARE

    def _changes_little(self, graph: Outline) -> bool:
        """New nodes alone, an opset or other Q/DQ nodes may change the kernels of all the rest."""
        replaced = self.best.graph.replaced_in(graph)
        if not replaced or graph.opset != self.best.graph.opset or replaced & (QUANTIZE | DEQUANTIZE):
            return False
        return self._share_of(replaced) < _LEAST_REPLACED

    def _share_of(self, operators: Collection[str], unknown: float = 1) -> float:
        """Return their share of the best's time. A kernel is named after its operator, as FusedConv is."""
        if self._profile is None or self._profile[0] is not self.best:
            self._profile = self.best, None
            with suppress(UntimedError):
                self._profile = self.best, self._meter.profile(self.best.path, self._left)
        if (profile := self._profile[1]) is None:
            return unknown
        names = [name.rpartition("::")[2] for name in operators]
        kernels = [item for item in profile["operators"] if any(name in item["operator"] for name in names)]
        return sum(item["share"] for item in kernels)

    def _try(self, alternative: Alternative, raced: set[Outline]) -> Speed | None:
        """Return None if it was not timed, as where it changes nothing."""
        self._progress(f"tuning: {alternative.label}, at most {self._left:.0f} s left")
        entrant = None
        try:
            entrant = self._entrants.enter(
                (*self.best.choice, alternative),
                unless=lambda graph: graph in raced or self._changes_little(graph),
            )
            if entrant is None:
                return None
            raced.add(entrant.graph)
            speed = self._meter.compare(
                self.best.path, entrant.path, self._left + self._overtime, self._goes_on, MOST_RACES
            )
            self._decide(alternative, entrant, speed)
            return speed
        except (UnfitError, UntimedError) as error:
            outcome = ("untried", "the time was up") if self.is_over else ("refused", str(error))
            self.record(alternative, *outcome)
            return None
        finally:
            if entrant is not None and entrant is not self.best:
                entrant.discard()
            gc.collect()  # The collector is paused, and a graph is full of cycles.

    def _goes_on(self, speed: Speed) -> bool:
        return speed.may_yet_win and (len(speed.races) < RACES or self._left > 0)

    def _decide(self, alternative: Alternative, entrant: Entrant, speed: Speed) -> None:
        before, after = speed.races[0].drifts
        growth = entrant.nbytes / self.best.nbytes
        if not speed.wins:
            self.record(alternative, "slower" if speed.speedup < _CLOSE else "no gain", speed=speed)
        elif after > _DRIFT_FACTOR * before + _DRIFT_SLACK:
            reason = (
                f"the runtime's kernels would move the outputs by {after:.1%}, and now do by {before:.1%}"
            )
            self.record(alternative, "refused", reason, speed)
        elif self._options.quantize and Totals(growth, 1 / speed.speedup).cost >= 1:
            self.record(alternative, "refused", f"the gain is not worth {growth:.2f} times the size", speed)
        elif alternative.rules_out_int8 and self._loses_to_int8(entrant):
            self.record(alternative, "refused", "int8 arithmetic is faster still", speed)
        else:
            self.record(alternative, "kept", speed=speed)
            self.ladder.append(entrant)

    def _loses_to_int8(self, entrant: Entrant) -> bool:
        """Under `--quantize`, the best so far may do better once its Convs are quantized."""
        if not self._options.quantize:
            return False
        from onnxfold.pipeline.quantization.rival import is_beaten_by_int8

        return is_beaten_by_int8(entrant.path, self.best.path, self.best.plan, self._options, self._meter)
