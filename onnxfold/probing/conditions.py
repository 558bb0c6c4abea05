"""Put an operator's failures down to what no passing case has, and make conditions of that."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from onnxfold.infer import Inference
from onnxfold.ir import dtypes
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.operators import Operator
from onnxfold.probing.models import Sample
from onnxfold.target.conditions import data_flags
from onnxfold.tuples import NamedTuple


class Feature(NamedTuple):
    key: str  # As in a target file, such as `rank` or `attributes.mode`.
    value: Any


class Trial(NamedTuple):
    operator: Operator
    features: frozenset[Feature]
    passed: bool


def trial_of(sample: Sample, passed: bool) -> Trial:
    model = model_from_proto(sample.model)
    Inference(model).infer_all()
    (node,) = model.graph
    found = {Feature("rank", node.inputs[0].rank)}
    for values, flags in zip((node.inputs, node.outputs), data_flags(node.operator), strict=True):
        data = [value for index, value in enumerate(values) if flags[min(index, len(flags) - 1)]]
        found.update(Feature("types", dtypes.name(value.dtype)) for value in data if value.dtype)
    for index, formal in enumerate(node.operator.schema.inputs if node.operator.schema else ()):
        value = node.input(index)
        found.add(Feature(f"inputs.{formal.name}.given", value is not None))
        if value is not None and value.const is None:
            found.add(Feature(f"inputs.{formal.name}.constant", False))
    for name, setting in (
        {**node.operator.defaults, **node.attributes} if not node.subgraphs else {}
    ).items():
        items = setting if isinstance(setting, tuple) else (setting,)
        found.update(
            Feature(f"attributes.{name}", item) for item in items if isinstance(item, str | int | float)
        )
    return Trial(node.operator, frozenset(found), passed)


def conditions(trials: Sequence[Trial]) -> tuple[list[str], int]:
    """Return the lines of the operator's table, and how many failures they leave unexplained."""
    innocent = {feature for trial in trials if trial.passed for feature in trial.features}
    suspects = [_suspects(trial, innocent) for trial in trials if not trial.passed]
    # Where a form differs in several ways, a condition might forbid what works.
    blamed = {
        feature for features in suspects if len({key for key, _ in features}) == 1 for feature in features
    }
    operator = max((trial.operator for trial in trials), key=lambda op: op.version)
    lines = []
    for key in sorted({feature.key for feature in blamed}):
        passing = {feature.value for feature in innocent if feature.key == key}
        failing = {feature.value for feature in blamed if feature.key == key}
        if key == "types":
            passing |= _common_types(operator) - failing
        elif (name := key.removeprefix("attributes.")) in operator.defaults:
            default = operator.defaults[name]
            passing |= set(default if isinstance(default, tuple) else [default]) - failing
        allowed = not failing.pop() if key.startswith("inputs.") else sorted(passing)
        lines.append(f"{key} = {json.dumps(allowed)}")
    return lines, sum(blamed.isdisjoint(features) for features in suspects)


def _suspects(trial: Trial, innocent: set[Feature]) -> set[Feature]:
    """Leave out what only a newer opset mentions, and how an input is given that no passing case has."""
    found, keys = set(trial.features - innocent), {feature.key for feature in innocent}
    defaults = {Feature(f"attributes.{name}", value) for name, value in trial.operator.defaults.items()}
    absent = {feature for feature in trial.features if feature.key.endswith(".given") and not feature.value}
    idle = {feature for feature in defaults | absent if feature.key not in keys} | {Feature("types", "float")}
    return (
        found
        - idle
        - {Feature(key.replace(".given", ".constant"), False) for key, _ in found if ".given" in key}
    )


def _common_types(operator: Operator) -> set[str]:
    """Those that were not tried get the benefit of the doubt."""
    formals = [*operator.schema.inputs, *operator.schema.outputs] if operator.schema else []
    common = {dtypes.name(dtype) for dtype in dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL}}
    return {name for name in common for formal in formals if f"tensor({name})" in formal.types}
