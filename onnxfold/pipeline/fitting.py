"""The user's data and test shapes are for the source. Fit them to the edited model, once for all stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnxfold.errors import UnverifiedError
from onnxfold.io import ModelSource
from onnxfold.pipeline.checking import as_file
from onnxfold.pipeline.search import Replay
from onnxfold.rewrite import Phase, Plan
from onnxfold.settings.options import CheckOptions, Options
from onnxfold.tuples import NamedTuple
from onnxfold.verification import InterfaceEdits

if TYPE_CHECKING:
    from onnxfold.pipeline.converted import Converted
    from onnxfold.pipeline.opened_check import Opened

Feeds = tuple[dict[str, Any], ...]


class Fitted(NamedTuple):
    """`inputs` suit the result. So do the models that stand in for the source, where there are any."""

    inputs: CheckOptions
    opened: Opened | None = None
    converted: Converted | None = None
    warnings: tuple[str, ...] = ()


def check_edits(replay: Replay, options: Options) -> InterfaceEdits:
    """Return the edits as the check takes them, read against the source."""
    edits = options.part(InterfaceEdits, trust_dim_names=options.trust_dim_names)
    if not (options.pin or options.input_shape):
        return edits
    from onnxfold.passes.edit.change_shapes import named_shapes
    from onnxfold.passes.edit.pin import pinned_arrays

    shapes = named_shapes(replay.source(), edits)
    pins = pinned_arrays(replay.source(), options.pin, shapes, options.dim)
    return replace(edits, input_shape=shapes, pin=pins)


def only_edits(plan: Plan) -> Plan:
    return plan._replace(passes=[each for each in plan.passes if each.definition.phase is Phase.EDIT])


def fit_inputs(source: ModelSource, replay: Replay, plan: Plan, options: Options) -> Fitted:
    """The check can follow a cut or a pin by itself, so those are fitted only where something is measured."""
    opened, converted = None, None
    measures = options.is_timed or any(each.definition.calibrated for each in plan.passes)
    if options.converts and (measures or options.verify):
        from onnxfold.pipeline.converted import Converted

        converted = Converted(replay, plan, options)
        options = converted.options
    if options.input_shape and (measures or options.verify):
        from onnxfold.pipeline.opened_check import open_source

        opened = open_source(replay, plan, options)
    inputs, warnings = opened.options if opened else options.part(CheckOptions), []
    if not (measures or opened or converted):
        return Fitted(inputs)
    try:
        if feeds := _data_at_cut(source, replay, options, opened):
            inputs = opened.options_with(feeds) if opened else replace(inputs, data=feeds)
    except UnverifiedError as error:
        warnings.append(f"--data is not used for what --inputs makes inputs of: {error}.")
    if opened and options.data and not inputs.data and not warnings:
        warnings.append("--data has the old length, so the result runs on generated inputs.")
    if converted:
        inputs = converted.fitted(inputs)
    elif not opened:
        inputs = _without_lost_inputs(inputs, replay, plan, options)
    return Fitted(inputs, opened, converted, tuple(warnings))


def _data_at_cut(source: ModelSource, replay: Replay, options: Options, opened: Opened | None) -> Feeds:
    """Return the feeds with what the source computes for the inputs that a cut makes, if there are any.

    Raises UnverifiedError if the source does not run on them.
    """
    own = {value.name for value in replay.source().graph.inputs} if options.inputs else set()
    if options.data is None or own.issuperset(options.inputs):
        return ()
    inputs, edits = options.part(CheckOptions), check_edits(replay, options)
    if opened is not None:
        inputs, edits = opened.source_options, opened.source_edits(edits)
    if inputs.data is None:
        raise UnverifiedError("the source cannot run at its sizes")
    from onnxfold.verification import Check

    with as_file(source) as path, Check(path, inputs, edits) as check:
        return tuple(check.given_feeds())


def _without_lost_inputs(inputs: CheckOptions, replay: Replay, plan: Plan, options: Options) -> CheckOptions:
    edits = only_edits(plan)
    if not edits.passes or (inputs.data is None and not inputs.test_shape):
        return inputs
    names = {value.name for value in replay.rewrite(edits)[0].graph.inputs}
    inputs = replace(inputs, test_shape={n: v for n, v in inputs.test_shape.items() if n in names})
    source = replay.source().graph.inputs
    if inputs.data is None or all(value.name in names for value in source):
        return inputs
    feeds = [feed for feed in inputs.data if isinstance(feed, Mapping)]
    if len(feeds) < len(inputs.data):  # Arrays may have the result's sizes by now, but files do not.
        from onnxfold.verification.inputs.user_data import read_feeds

        types = {value.name: value.declared.type for value in source if value.declared is not None}
        required = [v.name for v in source if v.stored is None and v.name not in options.pin]
        feeds = list(read_feeds(inputs.data, types, required).values())
    kept = ({name: value for name, value in feed.items() if name in names} for feed in feeds)
    return replace(inputs, data=tuple(filter(None, kept)) or None)
