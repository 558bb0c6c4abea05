"""Measure the tensors of the optimized model, for the passes that reduce its precision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxfold.errors import OptionError
from onnxfold.ir import Model
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.replay import Replay
from onnxfold.rewrite import Plan
from onnxfold.rewrite.registry import name_of
from onnxfold.settings.options import CheckOptions, Options
from onnxfold.verification import Check


class Calibration:
    def __init__(self, replay: Replay, options: Options) -> None:
        self._replay, self._options = replay, options
        self._measured: Plan | None = None
        self._ranges: Mapping[str, float] = {}

    def complete(self, plan: Plan) -> Plan:
        """Give a plan the ranges that its passes need. Other bans on those passes cost no new runs."""
        needy = [selected.definition for selected in plan.passes if selected.definition.calibrated]
        if not needy:
            return plan
        steps = {name_of(step) for definition in needy for step in definition.steps}
        earlier = plan._replace(
            passes=[selected for selected in plan.passes if selected.definition not in needy],
            bans=frozenset(ban for ban in plan.bans if ban[0] not in steps),
            ranges={},
        )
        if earlier != self._measured:
            self._measured, self._ranges = earlier, self._ranges_after(earlier)
        return plan._replace(ranges=self._ranges)

    def _ranges_after(self, plan: Plan) -> Mapping[str, float]:
        from onnxfold.passes.precision.ranges import expose_loop_ranges

        model, _ = self._replay.rewrite(plan)
        expose_loop_ranges(model)
        options = self._options.part(CheckOptions)
        with temporary_file(model) as path:
            try:
                with Check(path, self._fitted(options, model)) as check:
                    return check.source_ranges()
            except OptionError:  # A cut made inputs for which the user has no data.
                with Check(path, replace(options, data=None, test_shape={})) as check:
                    return check.source_ranges()

    def _fitted(self, options: CheckOptions, edited: Model) -> CheckOptions:
        """The user's inputs fit the source: leave out those that the edits took away."""
        names = {value.name for value in edited.graph.inputs}
        options = replace(options, test_shape={n: v for n, v in options.test_shape.items() if n in names})
        source = self._replay.source().graph.inputs
        if options.data is None or all(value.name in names for value in source):
            return options
        from onnxfold.verification.inputs.user_data import read_feeds

        types = {value.name: value.declared.type for value in source if value.declared is not None}
        required = [v.name for v in source if v.stored is None and v.name not in self._options.pin]
        feeds = read_feeds(options.data, types, required).values()
        return replace(options, data=tuple({n: v for n, v in feed.items() if n in names} for feed in feeds))
