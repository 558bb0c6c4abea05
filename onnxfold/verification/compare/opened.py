"""Compare a source with the same model after fixed dims were made dynamic, and before any optimization."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
from onnx import ModelProto

from onnxfold.errors import OptionError
from onnxfold.runtimes import RunError, Values
from onnxfold.verification.check import IfLost
from onnxfold.verification.inputs.search import Case
from onnxfold.verification.inputs.signature import declared_dims
from onnxfold.verification.options import OpenedDim
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import Gap, Tolerances, is_void
from onnxfold.verification.verdict import OutputDifference, Verdict

_DISTINCT_RUNS = 5  # Of the source, for one batch. A larger batch repeats them.
_MOST_PATHS = 4


class _DifferenceError(Exception):
    """Words that follow "the edited model"."""


class OpenedComparison:
    """It finds from the results where each output has its items, and so trusts nothing of the edit."""

    def __init__(self, reference: Reference, dims: Sequence[OpenedDim]) -> None:
        self._reference, self._tolerances = reference, Tolerances(reference.setup.options)
        self._batch = next((dim for dim in dims if dim.is_batch), None)
        self._lengths = [dim for dim in dims if not dim.is_batch]
        self._worst: dict[str, OutputDifference] = {}
        self._covered: list[str] = []
        self._not_covered: list[str] = []
        self._doubt = ""

    def verdict(self, proto: ModelProto, folder: str | None) -> Verdict:
        """Raises OptionError if the edited model does not run at the new sizes."""
        reference = self._reference
        if reference.stubs.operators:
            return Verdict("unverified", f"onnxruntime lacks {', '.join(reference.stubs.operators)}")
        self._declared = {info.name: declared_dims(info.type) for info in proto.graph.output}
        self._inputs = [info.name for info in proto.graph.input]
        if reference.source.random_nodes:
            self._doubt = "the model draws random numbers, so only shapes were compared with the source"
        try:
            with reference.risking(IfLost(blames_candidate=True)):
                self._session = reference.under_test(proto, folder).session()
                self._compare_at_old_sizes()
                if self._batch is not None:
                    self._compare_batches(self._batch)
            if self._lengths:
                self._try_lengths()
        except _DifferenceError as error:
            return Verdict("mismatch", f"the edited model {error}", tuple(self._worst.values()))
        except RunError as error:
            if error.exhausted:
                return Verdict("unverified", f"the edited model stops at {error}", cut_short=True)
            return Verdict("mismatch", f"the edited model does not run where the source does: {error}")
        if all(is_void(value) for case in reference.cases for value in case.outputs.values()):
            self._doubt = "nothing was compared: the source's outputs were empty or all NaN"
        return Verdict(
            "unverified" if self._doubt else "verified",
            self._doubt,
            tuple(self._worst.values()),
            covered=tuple(self._covered),
            not_covered=tuple(self._not_covered),
        )

    def _run(self, feed: Values) -> Values:
        reference = self._reference
        own = {name: feed[name] for name in self._inputs if name in feed}
        results = self._session.run(own, reference.outputs, reference.run_seconds)
        for name, value in results.items():
            pairs = zip(self._declared.get(name) or (), getattr(value, "shape", ()), strict=False)
            if any(isinstance(dim, int) and dim != size for dim, size in pairs) and not self._is_misdeclared(
                name
            ):
                raise _DifferenceError(
                    f"gives {name!r} the shape {list(value.shape)}, which it does not declare"
                )
        return results

    def _is_misdeclared(self, name: str) -> bool:
        """The source's own declaration may be wrong."""
        shapes = [getattr(case.outputs[name], "shape", ()) for case in self._reference.cases]
        dims = self._declared[name] or ()
        return any(
            isinstance(d, int) and d != n for shape in shapes for d, n in zip(dims, shape, strict=False)
        )

    def _difference(self, name: str, want: Any, got: Any) -> Gap | None:
        tolerance = self._tolerances.of(self._reference.source.flow, name)
        if self._reference.source.random_nodes and np.shape(want) == np.shape(got):
            return None
        gap, limit = tolerance.gap(want, got), tolerance.limit(want)
        found = OutputDifference(name, gap.peak, limit)
        self._worst[name] = max(self._worst.get(name, found), found)
        return gap if gap.peak > limit else None

    def _compare_at_old_sizes(self) -> None:
        for case in self._reference.cases:
            for name, got in self._run(case.feed).items():
                if gap := self._difference(name, case.outputs[name], got):
                    raise _DifferenceError(
                        f"differs at the source's own sizes: the output {name!r} has {gap}"
                    )
        self._covered.append("the edited model against the source, at the source's sizes")

    def _compare_batches(self, batch: OpenedDim) -> None:
        paths = {case.taken: case for case in reversed(self._reference.cases)}
        for first in list(paths.values())[-_MOST_PATHS:]:
            runs = self._alike(first, batch)
            if len(runs) < 2:
                self._doubt = "no two different items ran, so it is not known that they stay apart"
            for size in batch.test_sizes:
                if size != batch.old:
                    self._compare_batch(list(islice(cycle(runs), -(-size // batch.old))), size, batch)
        how = "item by item" if batch.old == 1 else f"{batch.old} items at a time"
        sizes = " and ".join(str(size) for size in batch.test_sizes if size != batch.old)
        self._covered += [f"a batch of {sizes} against the source, run {how}"] * bool(sizes)

    def _alike(self, first: Case, batch: OpenedDim) -> list[Case]:
        """Return runs of the source that differ only in the inputs that have a batch."""
        shared = {
            name: first.feed[name] for name in self._inputs if name in first.feed and name not in batch.axes
        }
        runs, fed = [first], {info.name for info in self._reference.proto.graph.input}
        for feed in self._other_feeds(first):
            if len(runs) == _DISTINCT_RUNS:
                break
            if any(np.shape(feed[name]) != np.shape(first.feed[name]) for name in batch.axes if name in feed):
                continue
            with suppress(RunError):
                given = {n: v for n, v in (feed | shared).items() if n in fed}
                case = self._reference.run(given)
                fits = all(_same(case.feed[name], value) for name, value in shared.items())
                fits &= all(case.feed[name].shape == first.feed[name].shape for name in batch.axes)
                if fits and not any(
                    all(_same(case.feed[n], run.feed[n]) for n in batch.axes) for run in runs
                ):
                    runs.append(case)
        return runs

    def _other_feeds(self, first: Case) -> Iterator[Values]:
        reference = self._reference
        if reference.search is not None and first.spec is not None:
            for draw in range(1, 2 * _DISTINCT_RUNS):
                yield first.feed | reference.search.maker.make(
                    replace(first.spec, draw=first.spec.draw + draw)
                )
        yield from (case.feed for case in reference.cases if case.feed.keys() == first.feed.keys())
        # In another order, the user's values stay valid.
        yield {n: np.roll(v, 1) if isinstance(v, np.ndarray) else v for n, v in first.feed.items()}

    def _compare_batch(self, runs: Sequence[Case], size: int, batch: OpenedDim) -> None:
        try:
            results = self._run(_stacked(runs, size, batch))
        except RunError as error:
            if error.exhausted:
                raise
            raise OptionError(f"--input-shape: a batch of {size} stops at {error}") from None
        for name, whole in results.items():
            for index, case in enumerate(runs):
                want, got = _parts(case.outputs[name], whole, index, size, batch.old)
                if (gap := self._difference(name, want, got)) is None:
                    continue
                if not self._is_rounding(name, case, index, got, size, batch):
                    raise _DifferenceError(
                        f"does not give each of {size} items what the source gives it: "
                        f"the output {name!r} has {gap}"
                    )
                self._doubt = f"in a batch of {size}, a step magnifies rounding, and {name!r} has {gap}"

    def _is_rounding(self, name: str, case: Case, index: int, got: Any, size: int, batch: OpenedDim) -> bool:
        """Kernels round otherwise in a batch. Behind a step that shows, whatever the other items are."""
        flow = self._reference.source.flow
        if self._tolerances.is_strict or name not in flow.steps.keys() | flow.below(flow.steps):
            return False
        alone = self._run(_stacked([case] * -(-size // batch.old), size, batch))[name]
        want, again = _parts(case.outputs[name], alone, index, size, batch.old)
        return np.shape(want) == np.shape(got) and _same(again, got)

    def _try_lengths(self) -> None:
        """Nothing says what other lengths should give, but the model must run there."""
        failure = None
        for sizes in dict.fromkeys(zip(*[_trial_sizes(dim) for dim in self._lengths], strict=True)):
            feed = dict(self._reference.cases[0].feed)
            for dim, size in zip(self._lengths, sizes, strict=True):
                for name, axis in dim.pairs:
                    feed[name] = feed[name].take(range(size), axis, mode="wrap")
            try:
                self._run(feed)
            except RunError as error:
                if error.exhausted:
                    raise
                failure = failure or f"at {' by '.join(map(str, sizes))} it stops at {error}"
                continue
            self._not_covered += [
                f"what the model should give where {dim.label} is not {dim.old}, which the source cannot "
                f"show: the edited model ran at {size}"
                for dim, size in zip(self._lengths, sizes, strict=True)
            ]
            return
        raise OptionError(f"--input-shape: the model cannot take another size: {failure}")


def _trial_sizes(dim: OpenedDim) -> list[int]:
    """A table of positions may allow only shorter inputs, and a stride only multiples."""
    if dim.new is not None:
        return [dim.new] * 3
    return [2 * dim.old, max(dim.old // 2, 1) if dim.old > 1 else 3, dim.old + 1]


def _same(first: Any, second: Any) -> bool:
    is_float = isinstance(first, np.ndarray) and first.dtype.kind == "f"
    return first is second or np.array_equal(first, second, equal_nan=is_float)


def _stacked(runs: Sequence[Case], size: int, batch: OpenedDim) -> Values:
    return runs[0].feed | {
        name: np.concatenate([case.feed[name] for case in runs], axis).take(range(size), axis)
        for name, axis in batch.axes.items()
    }


def _parts(want: Any, whole: Any, index: int, size: int, old: int) -> tuple[Any, Any]:
    """Return what one run of the source gave for the items that a batch has of it, and the batch's part."""
    count = min(old, size - index * old)
    if isinstance(want, list) and isinstance(whole, list) and len(whole) * old == len(want) * size:
        return want[: len(want) * count // old], whole[len(want) * index :][: len(want) * count // old]
    if isinstance(want, np.ndarray) and isinstance(whole, np.ndarray) and want.ndim == whole.ndim:
        for axis, (had, has) in enumerate(zip(want.shape, whole.shape, strict=True)):
            if had != has and has * old == had * size:
                taken = np.arange(had * count // old)
                return want.take(taken, axis), whole.take(taken + had * index, axis)
    return want, whole  # An output without a batch must be what every item gives.
