"""Measure the tensors of the optimized model, for the passes that reduce its precision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxfold.errors import OptionError
from onnxfold.ir import Model
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.search import Replay
from onnxfold.rewrite import Plan
from onnxfold.settings.options import CheckOptions, Edits, Options
from onnxfold.verification import Check


def calibrate(plan: Plan, replay: Replay, options: Options, inputs: CheckOptions | None) -> Plan:
    """Return the plan with the ranges that its passes need, measured on what the other passes make."""
    others = [selected for selected in plan.passes if not selected.definition.calibrated]
    if len(others) == len(plan.passes):
        return plan
    from onnxfold.passes.precision.ranges import expose_loop_ranges

    model, _ = replay.rewrite(plan._replace(passes=others))
    expose_loop_ranges(model)
    given = options.part(CheckOptions)
    with temporary_file(model) as path:
        try:
            with Check(path, fitted(inputs or given, options, replay.source(), model)) as check:
                return plan._replace(ranges=check.source_ranges())
        except OptionError:  # A cut made inputs for which the user has no data.
            with Check(path, replace(given, data=None, test_shape={})) as check:
                return plan._replace(ranges=check.source_ranges())


def fitted(options: CheckOptions, edits: Edits, original: Model, edited: Model) -> CheckOptions:
    """The user's inputs fit the source: leave out those that the edits took away."""
    if edits.converts:  # They were converted for the result.
        return options
    names = {value.name for value in edited.graph.inputs}
    options = replace(options, test_shape={n: v for n, v in options.test_shape.items() if n in names})
    source = original.graph.inputs
    if options.data is None or all(value.name in names for value in source):
        return options
    feeds = [feed for feed in options.data if isinstance(feed, Mapping)]
    if len(feeds) < len(options.data):  # Arrays may have the result's sizes by now, but files do not.
        from onnxfold.verification.inputs.user_data import read_feeds

        types = {value.name: value.declared.type for value in source if value.declared is not None}
        required = [v.name for v in source if v.stored is None and v.name not in edits.pin]
        feeds = list(read_feeds(options.data, types, required).values())
    kept = ({name: value for name, value in feed.items() if name in names} for feed in feeds)
    return replace(options, data=tuple(filter(None, kept)) or None)
