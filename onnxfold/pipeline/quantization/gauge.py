"""Measure a lossy model against the exact one's outputs, in units of the budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from onnxfold.pipeline.quantization import samples as sampling
from onnxfold.pipeline.quantization.exposure import exposure
from onnxfold.pipeline.quantization.messages import Job, NothingFitsError
from onnxfold.pipeline.quantization.runner import Runner
from onnxfold.runtimes import RunError, Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.acceptance import limit_of
from onnxfold.verification.accuracy import Distances, distance, distances
from onnxfold.verification.probes.model import ProbeSession

_WORST = 1.5  # Budgets that a single sample may cost.
_UNLUCKY = 1.5  # Standard deviations by which the logits of an unsure sample are taken to move.
_MARGINS = {"real": 1.0, "tokens": 0.75, "noise": 0.5}  # The share of the budget that may be spent.
_MOST_SAMPLES = 128
_MOST_SECONDS = 4.0  # Past `ENOUGH` samples, for one run of them all.
_MOST_BYTES = 200 << 20  # Past the fewest, for the exact outputs that are kept.
_FEWEST_SAMPLES = 4


class Sample(NamedTuple):
    feed: Values
    outputs: Values


class Gauge:
    """Making one runs the exact model. Raises NothingFitsError if it cannot be measured."""

    def __init__(self, job: Job, runner: Runner) -> None:
        self._job, self._runner = job, runner
        self.seconds = math.inf  # Of one run.
        given = sampling.given_feeds(job)
        self.given = len(given)
        try:
            session = runner.load(job.exact)
            if 0 < len(given) < sampling.ENOUGH // 2:
                given = self._if_they_run(session, sampling.split_batches(job, given)) or given
            samples = sampling.Samples(given, "real")
            if len(given) < 2:
                samples = sampling.generated_samples(job, runner.runtime)
            runner.draws = session.is_random and self._differs_by_run(session, samples.feeds[0])
            ran = self._run_some(session, samples.feeds)
            self.search, self.held_out = ran[::2], ran[1::2]
            if len(given) == 1:
                self.held_out = self._run_some(session, given)
        except RunError as error:
            raise NothingFitsError(f"onnxruntime cannot run it to measure errors ({error})") from None
        self.kind, self.generated = samples.kind, not given
        limits = {name: limit_of(job.budget, name) for name in ran[0].outputs}
        self.limits = {name: limit * _MARGINS[self.kind] for name, limit in limits.items() if limit}
        for part in (self.search, self.held_out):
            if not any(self._shows(sample.outputs[name]) for sample in part for name in self.limits):
                raise NothingFitsError("its outputs on the samples are empty, zero or NaN, and show no error")

    def outputs_with_error(self) -> set[str]:
        """Return the outputs that are other than empty, zero or NaN on some sample of the search."""
        return {name for _, outputs in self.search for name, value in outputs.items() if self._shows(value)}

    @staticmethod
    def _shows(value: object) -> bool:
        found = distance(value, value)
        return found is not None and (found.cosine is not None or _is_label(value))

    def _differs_by_run(self, session: ProbeSession, feed: Values) -> bool:
        first, again = (self._runner.run(session, feed) for _ in range(2))
        return any((found := distance(first[name], again[name])) and found.error > 1e-5 for name in first)

    def _if_they_run(self, session: ProbeSession, feeds: list[Values]) -> list[Values]:
        try:
            for feed in feeds:
                self._runner.run(session, feed)
        except RunError:
            return []
        return feeds

    def _run_some(self, session: ProbeSession, feeds: list[Values]) -> list[Sample]:
        """Of many feeds, take as many as time and memory allow."""
        runner, spent, nbytes = self._runner, 0.0, 0
        samples: list[Sample] = []
        for feed in sampling.shuffled(feeds)[:_MOST_SAMPLES]:
            start = runner.clock()
            samples.append(Sample(feed, runner.run(session, feed)))
            spent += runner.clock() - start
            nbytes += sum(getattr(value, "nbytes", 0) for value in samples[-1].outputs.values())
            if len(samples) >= sampling.ENOUGH and spent > _MOST_SECONDS:
                break
            if len(samples) >= _FEWEST_SAMPLES and nbytes > _MOST_BYTES:
                break
        self.seconds = max(spent / len(samples), 1e-6)
        return samples

    def measure(
        self, session: ProbeSession, samples: Sequence[Sample], extra: Values | None = None
    ) -> list[Distances]:
        """With `extra` inputs, as a probe takes, only the outputs that have a budget are compared."""
        results: list[Distances] = []
        for feed, want in samples:
            got = self._runner.run(session, feed | (extra or {}))
            found = distances(want, got, want if extra is None else self.limits)
            results.append(
                {n: each and each._replace(exposure=exposure(want[n], got[n])) for n, each in found.items()}
            )
        return results

    def _shares_of(self, name: str, found: Sequence[Distances]) -> list[float]:
        return [each.error / self.limits[name] for sample in found if (each := sample[name]) is not None]

    def _exposed(self, found: Sequence[Distances]) -> float:
        """Return the share of the budget that a sample would need if the model were unsure of it."""
        shares = [0.0]
        for name, limit in self.limits.items():
            squares = [each.exposure**2 for sample in found if (each := sample[name]) is not None]
            shares.append(_UNLUCKY * math.sqrt(fmean(squares or [0])) / limit / _WORST)
        return max(shares)

    def load(self, found: Sequence[Distances]) -> float:
        """Return the mean squared share of the budget. Those of separate layers add up."""
        seen = (
            fmean([share * share for share in self._shares_of(name, found)] or [0]) for name in self.limits
        )
        return max([*seen, self._exposed(found) ** 2])

    def bound(self, found: Sequence[Distances], unused: Sequence[Distances] = ()) -> float:
        """Return the share of the budget that other samples may need, given the scatter of these.

        A choice suits the samples that it was made on, so they cannot lower the mean of `unused` ones.
        """
        bound = self._exposed([*found, *unused])
        for name in self.limits:
            shares, fresh = self._shares_of(name, [*found, *unused]), self._shares_of(name, unused)
            if not all(map(math.isfinite, shares)):
                return math.inf
            if shares:
                bound = max(bound, self._with_margin(shares, fmean(fresh or [0])))
        return bound

    def _with_margin(self, shares: list[float], least_mean: float) -> float:
        mean, count = fmean(shares), len(self.search) + len(self.held_out)
        scatter = max(stdev(shares) if len(shares) > 1 else 0.0, 0.25 * mean * (len(shares) < 3))
        # Where errors scatter widely, as behind a Softmax, a rare sample is far worse than any seen.
        worst = max(shares) * (1 + scatter / (mean or 1) * math.sqrt(sampling.ENOUGH / count))
        return max(max(mean, least_mean) + 2 * scatter / math.sqrt(count / 2), worst / _WORST)


def _is_label(value: object) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", "f") != "f"
