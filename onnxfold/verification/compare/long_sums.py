"""Compare sums over millions of terms, where a kernel that adds one term at a time falls behind."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from onnxfold.runtimes import RunError, Values
from onnxfold.verification.compare.edges import Fault
from onnxfold.verification.compare.parts import ModelPair
from onnxfold.verification.inputs.feeds import FeedSpec
from onnxfold.verification.inputs.search import Search
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.model import ModelUnderTest
from onnxfold.verification.tolerance import Tolerances, is_float

KIND = "a sum of millions of terms"
_TERMS = 1 << 22
_MOST_ELEMENTS = 1 << 26  # In all tensors of one run.
_MOST_KEYS = 3
_MARGIN = 4


def first_fault(pair: ModelPair, search: Search, tolerances: Tolerances) -> Fault | None:
    """Run the part before any learned layer, if the models sum in different ways there."""
    if _sum_alike(pair):
        return None
    keys, base = search.signature.open, search.base
    with suppress(RunError):
        heads = pair.first_layers(0, tolerances)
        if heads is None or not heads.outputs or _sum_alike(heads):
            return None
        for key in keys[::-1][:_MOST_KEYS]:
            with suppress(RunError):
                least = replace(base, sizes=base.sizes | dict.fromkeys(keys, 1))
                feed = _long_feed(heads.source, search, least, key)
                if feed and (fault := _fault_on(heads, feed, tolerances)):
                    return fault
    return None


def _sum_alike(pair: ModelPair) -> bool:
    return pair.source.flow.early_sums == pair.candidate.flow.early_sums


def _long_feed(head: ModelUnderTest, search: Search, least: FeedSpec, key: str) -> Values | None:
    """Return None unless the tensors grow no faster than the axis."""

    def feed_at(length: int) -> Values:
        return search.maker.make(replace(least, sizes=least.sizes | {key: length}))

    def elements_at(length: int) -> int:
        feed = feed_at(length)
        inner = head.sizes(feed, [name for name in head.flow.parents if name not in head.flow.containers])
        return sum(inner.values()) + sum(getattr(value, "size", 0) for value in feed.values())

    short, double = elements_at(64), elements_at(128)
    if not short < double <= 2 * short:
        return None
    return feed_at(min(_TERMS, _MOST_ELEMENTS * 64 // (double - short)))


def _fault_on(heads: ModelPair, feed: Values, tolerances: Tolerances) -> Fault | None:
    """Either model may be the less exact, so the source in float64 decides."""
    flow = heads.source.flow
    want, got = (session.run(feed, heads.outputs) for session in heads.sessions)
    names = [n for n in want if is_float(want[n]) and not tolerances.agree(flow, n, want[n], got[n])]
    if not names:
        return None
    exact = heads.source.session(taps.in_double(heads.source.up_to(names).proto)).run(feed, names)
    for name in names:
        tolerance, truth = tolerances.automatic.of(flow, name), exact[name].astype(want[name].dtype)
        ours, theirs = tolerance.gap(truth, want[name]), tolerance.gap(truth, got[name])
        if theirs.peak > _MARGIN * (tolerance.limit(truth) + ours.peak):
            return Fault(f"on {KIND}, the tensor {name!r} has {theirs}", name)
    return None
