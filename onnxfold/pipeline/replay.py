"""Rewrite a source from the start, as often as blame needs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnxfold.errors import OptionError
from onnxfold.io import ModelSource, load_model
from onnxfold.io.stamps import Stamp, confirm_unchanged
from onnxfold.ir import Model
from onnxfold.pipeline.checking import temporary_file
from onnxfold.rewrite import Phase, Plan, Selected, rewrite
from onnxfold.rewrite.log import Log
from onnxfold.rewrite.plan import Ban
from onnxfold.settings.options import Options
from onnxfold.verification import Check, CheckOptions


class Replay:
    """The same plan gives the same model and the same log each time."""

    def __init__(self, source: ModelSource, options: Options) -> None:
        self._source = source
        self._options = options
        self.stamps: dict[Path, Stamp] = {}  # Of the source's files, as they were first loaded.
        self._ranges: dict[frozenset[Ban], Mapping[str, float]] = {}

    def load(self) -> Model:
        confirm_unchanged(self.stamps)
        model = load_model(self._source, allow_outside_weights=self._options.allow_outside_weights)
        model.stamps = self.stamps = model.stamps | self.stamps
        return model

    def rewrite(self, plan: Plan, model: Model | None = None) -> tuple[Model, Log]:
        """Run the plan on the source, or on a copy of it that is already loaded."""
        passes = [
            selected._replace(options=replace(selected.options, ranges=self._ranges_for(plan)))
            if _is_half(selected)
            else selected
            for selected in plan.passes
        ]
        model = model or self.load()
        return model, rewrite(model, plan._replace(passes=passes))

    def _ranges_for(self, plan: Plan) -> Mapping[str, float]:
        """Measure the tensors of the optimized float32 model, to tell which overflow float16."""
        from onnxfold.passes.precision.loop_ranges import expose_loop_ranges

        if plan.bans not in self._ranges:
            passes = [selected for selected in plan.passes if not _is_half(selected)]
            model, _ = self.rewrite(plan._replace(passes=passes, stop_after=None))
            expose_loop_ranges(model)
            with temporary_file(model) as path:
                try:
                    self._ranges[plan.bans] = _measure(path, self._runs_for(model))
                except OptionError:  # A cut made inputs for which the user has no data.
                    generated = replace(self._options.part(CheckOptions), data=None, test_shape={})
                    self._ranges[plan.bans] = _measure(path, [generated])
        return self._ranges[plan.bans]

    def _runs_for(self, edited: Model) -> list[CheckOptions]:
        """The user's inputs fit the source: leave out those that the edits took away."""
        options = self._options.part(CheckOptions)
        names = {value.name for value in edited.graph.inputs}
        shapes = {name: shape for name, shape in options.test_shape.items() if name in names}
        options = replace(options, test_shape=shapes)
        if options.data is None:
            return [options]
        source = self.load().graph.inputs
        if all(value.name in names for value in source):
            return [options]
        from onnxfold.verification.inputs.user_data import read_feeds

        types = {value.name: value.declared.type for value in source if value.declared is not None}
        required = [v.name for v in source if v.stored is None and v.name not in self._options.pin]
        return [
            replace(options, data=({name: value for name, value in feed.items() if name in names},))
            for feed in read_feeds(options.data, types, required).values()
        ]


def _is_half(selected: Selected) -> bool:
    return selected.definition.phase is Phase.PRECISION


def _measure(path: Path, runs: Sequence[CheckOptions]) -> dict[str, float]:
    ranges: dict[str, float] = {}
    for options in runs:
        with Check(path, options) as check:
            ranges |= {name: max(peak, ranges.get(name, 0)) for name, peak in check.source_ranges().items()}
    return ranges
