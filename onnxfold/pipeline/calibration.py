"""Measure the tensors of the optimized model, for the passes that reduce its precision."""

from __future__ import annotations

from dataclasses import replace

from onnxfold.errors import OptionError
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.search import Replay
from onnxfold.rewrite import Plan
from onnxfold.settings.options import CheckOptions


def calibrate(plan: Plan, replay: Replay, inputs: CheckOptions) -> Plan:
    """Return the plan with the ranges that its passes need, measured on what the other passes make."""
    others = [selected for selected in plan.passes if not selected.definition.calibrated]
    if len(others) == len(plan.passes):
        return plan
    from onnxfold.passes.precision.ranges import expose_loop_ranges
    from onnxfold.verification import Check

    model, _ = replay.rewrite(plan._replace(passes=others))
    expose_loop_ranges(model)
    with temporary_file(model) as path:
        try:
            with Check(path, inputs) as check:
                return plan._replace(ranges=check.source_ranges())
        except OptionError:  # A cut made inputs for which the user has no data.
            with Check(path, replace(inputs, data=None, test_shape={})) as check:
                return plan._replace(ranges=check.source_ranges())
