"""Rewrite a source from the start, as often as blame needs it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxfold.errors import OptionError
from onnxfold.io import ModelSource, load_model
from onnxfold.ir import Model
from onnxfold.passes.edit import HalfOptions
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.options import Options
from onnxfold.rewrite import Plan, rewrite
from onnxfold.rewrite.log import Log
from onnxfold.rewrite.plan import Ban
from onnxfold.verification import Check


class Replay:
    """The same plan gives the same model and the same log each time."""

    def __init__(self, source: ModelSource, options: Options) -> None:
        self._source = source
        self._options = options
        self._ranges: dict[frozenset[Ban], Mapping[str, float]] = {}

    def load(self) -> Model:
        return load_model(self._source, allow_outside_weights=self._options.allow_outside_weights)

    def rewrite(self, plan: Plan, model: Model | None = None) -> tuple[Model, Log]:
        """Run the plan on the source, or on a copy of it that is already loaded."""
        passes = [
            replace(selected, options=replace(selected.options, ranges=self._ranges_for(plan)))
            if isinstance(selected.options, HalfOptions)
            else selected
            for selected in plan.passes
        ]
        model = model or self.load()
        return model, rewrite(model, replace(plan, passes=passes))

    def _ranges_for(self, plan: Plan) -> Mapping[str, float]:
        """Measure the tensors of the optimized float32 model, to tell which overflow float16."""
        if plan.bans not in self._ranges:
            passes = [selected for selected in plan.passes if not isinstance(selected.options, HalfOptions)]
            model, _ = self.rewrite(replace(plan, passes=passes, stop_after=None))
            options = self._options.check_options()
            with temporary_file(model) as path:
                try:
                    with Check(path, options) as check:
                        self._ranges[plan.bans] = check.source_ranges()
                except OptionError:  # The user's inputs fit the source, and edits changed the interface.
                    with Check(path, replace(options, data=None, test_shapes={})) as check:
                        self._ranges[plan.bans] = check.source_ranges()
        return self._ranges[plan.bans]
