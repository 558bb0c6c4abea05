"""The check of a model whose fixed dims change. The source cannot run at the new sizes, so it has two links.

First the model with those dims made dynamic, and nothing optimized, is compared with the source. Then it
stands in for the source. So a fault of the edit shows before any rule has run, and no rule is blamed for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TypeProto

from onnxfold.errors import MismatchError, OptionError
from onnxfold.ir import Model, Value
from onnxfold.passes.edit.change_shapes import ShapeChange, may_open_dims
from onnxfold.passes.edit.interface import open_only
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.search import Replay
from onnxfold.rewrite import Plan
from onnxfold.settings.options import CheckOptions, Edits, Options
from onnxfold.verification import Acceptance, Check, InterfaceEdits, Verdict
from onnxfold.verification.inputs.user_data import read_feeds
from onnxfold.verification.options import OpenedDim

Feed = Mapping[str, Any]


class OpenedCheck(Check):
    """Compares candidates with the opened model, and adds what `first` found of that one."""

    def __init__(
        self,
        opened: Path,
        options: CheckOptions,
        edits: InterfaceEdits,
        acceptance: Acceptance,
        first: Verdict,
    ) -> None:
        super().__init__(opened, options, edits, acceptance=acceptance)
        self._first = first

    def compare(self, candidate: Path) -> Verdict:
        first, second = self._first, super().compare(candidate)
        if second.status == "mismatch":
            return second
        worst = {output.name: output for output in sorted([*first.outputs, *second.outputs])}
        both = second._replace(
            outputs=tuple(worst[output.name] for output in second.outputs),
            covered=(*first.covered, "the result against the edited model, as follows", *second.covered),
            not_covered=(*first.not_covered, *second.not_covered),
        )
        if first.status == "unverified":
            return both._replace(status=first.status, reason=first.reason, cut_short=first.cut_short)
        if first.not_covered and second.status == "verified":
            return both._replace(reason="only at the source's own lengths, as it cannot run at new ones")
        return both


class Opened:
    """The model between the two links, and the user's test inputs as each link takes them."""

    def __init__(
        self, model: Model, change: ShapeChange, source_inputs: Sequence[Value], options: Options
    ) -> None:
        self._model, self._at_source, self._doubts = model, change.at_source, change.doubts
        self._dims = [
            OpenedDim(name, c.old, _size(c.new, options.dim), [(v.name, a) for v, a in c.axes], c.is_batch)
            for name, c in change.opened.items()
        ]
        names = [value.name for value in model.graph.inputs]
        types = {value.name: value.declared.type for value in source_inputs if value.declared is not None}
        required = [v.name for v in source_inputs if v.stored is None and v.name not in options.pin]
        self.source_options, self.options = _fitted(
            options.part(CheckOptions), types, required, self._dims, names
        )

    def source_edits(self, edits: InterfaceEdits) -> InterfaceEdits:
        return replace(edits, input_shape=self._at_source)

    def options_with(self, feeds: Sequence[Feed]) -> CheckOptions:
        """Return the second link's options, from feeds of the source's sizes that hold each of its inputs."""
        inputs = self._model.graph.inputs
        types = {value.name: value.declared.type for value in inputs if value.declared is not None}
        required = [value.name for value in inputs if value.stored is None]
        _, fitted = _fitted(
            replace(self.options, data=tuple(feeds)), types, required, self._dims, list(types)
        )
        return fitted

    def check_edit(
        self, source: Path, edits: InterfaceEdits, resources: ExitStack
    ) -> tuple[Path, InterfaceEdits, Callable[..., Check]]:
        """Return the second link's source, edits and kind of check. Raises MismatchError for a wrong edit."""
        path, dims = resources.enter_context(temporary_file(self._model)), self._dims
        with Check(source, self.source_options, self.source_edits(edits)) as check:
            first = check.compare_opened(path, dims)
        if first.status == "mismatch":
            raise MismatchError(f"--input-shape fails its check, before any optimization: {first.reason}")
        if first.status == "verified" and self._doubts:
            reason = f"{self._doubts[0]}, and the source cannot be compared at another size"
            first = first._replace(status="unverified", reason=reason)
        sizes = {**edits.dim, **{dim.name: dim.new for dim in dims if dim.new is not None}}
        rest = replace(
            edits, input_shape={}, dim=sizes, pin={}, inputs=(), outputs=(), test_sizes=_test_sizes(dims)
        )
        return path, replace(rest, origin=None), partial(OpenedCheck, first=first)


def open_source(replay: Replay, plan: Plan, options: Options) -> Opened | None:
    """Return None if no fixed dim changes."""
    edits, source = options.part(Edits), replay.source()
    if not may_open_dims(source, edits):
        return None
    inputs, model = source.graph.inputs, replay.load()
    change = open_only(model, plan, edits)
    return Opened(model, change, inputs, options) if change.opened else None


def _size(new: int | str, named: Mapping[str, int]) -> int | None:
    return new if isinstance(new, int) else named.get(new)


def _test_sizes(dims: Sequence[OpenedDim]) -> tuple[dict[str, int], ...]:
    """The result runs where the edited model was compared with the source."""
    old = {dim.name: dim.old for dim in dims if dim.new is None}
    batches = [
        {dim.name: size} for dim in dims if dim.is_batch and dim.new is None for size in dim.test_sizes
    ]
    return tuple(old | batch for batch in batches or [{}])


def _fitted(
    options: CheckOptions,
    types: Mapping[str, TypeProto],
    required: Sequence[str],
    dims: Sequence[OpenedDim],
    names: Sequence[str],
) -> tuple[CheckOptions, CheckOptions]:
    """Return the options for each link. The user's inputs may have the old sizes or the new ones."""
    pairs = [(dim, name, axis) for dim in dims for name, axis in dim.pairs if name in types]
    old_shapes = {name: list(shape) for name, shape in options.test_shape.items()}
    for dim, name, axis in pairs:
        if axis < len(old_shapes.get(name, ())):
            old_shapes[name][axis] = dim.old
    before = replace(options, test_shape={name: tuple(shape) for name, shape in old_shapes.items()})
    after = replace(options, test_shape={n: shape for n, shape in options.test_shape.items() if n in names})
    if options.data is None:
        return before, after
    opened = {name: TypeProto.FromString(declared.SerializeToString()) for name, declared in types.items()}
    for _, name, axis in pairs:
        opened[name].tensor_type.shape.dim[axis].Clear()
    batch = next((dim for dim in dims if dim.is_batch), None)
    olds: list[Feed] = []
    news: list[Feed] = []
    for origin, feed in read_feeds(options.data, opened, required).items():
        sizes = [(dim, feed[name].shape[axis]) for dim, name, axis in pairs if name in feed]
        is_old = all(dim.is_batch or size == dim.old for dim, size in sizes)
        is_new = all(dim.is_batch or dim.new in (None, size) for dim, size in sizes)
        if not (is_old or is_new) or any(size == 0 for _, size in sizes):
            raise OptionError(
                f"{origin}: its sizes are neither those of the source nor those of --input-shape"
            )
        olds += _in_batches(feed, batch, batch and batch.old) if is_old else []
        if is_new and types.keys() >= set(names):  # An input that a cut made gets its data later.
            news += _in_batches({n: v for n, v in feed.items() if n in names}, batch, batch and batch.new)
    return replace(before, data=tuple(olds) or None), replace(after, data=tuple(news) or None)


def _in_batches(feed: Feed, batch: OpenedDim | None, size: int | None) -> list[Feed]:
    """Cut a feed into batches of one size. The last is filled up with the first items."""
    axes = {name: axis for name, axis in batch.pairs if name in feed} if batch else {}
    if size is None or not axes:
        return [feed]
    count = max(feed[name].shape[axis] for name, axis in axes.items())
    return [
        {**feed, **{n: feed[n].take(np.arange(start, start + size), a, mode="wrap") for n, a in axes.items()}}
        for start in range(0, count, size)
    ]
