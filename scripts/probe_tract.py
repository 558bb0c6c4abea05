"""Write the `tract` target from what the installed tract computes.

    python -m scripts.probe_tract

An operator is allowed if tract gets at least one of its cases right. A failure is put down to what
no passing case has: an element type, an attribute's value, an optional input or a rank. That
becomes a condition. Failures that none of these explains are listed in the file; an operator that has
one and also a function body is left out, so that it gets expanded.
"""

from __future__ import annotations

import json
import textwrap
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from onnxfold.ir import Node, dtypes
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.operators import Operator
from onnxfold.target.conditions import data_flags
from onnxfold.target.target import qualified_name
from scripts.tract_cases import Case, Tract, common_cases, onnx_cases, recurrent_cases

DESTINATION = Path(__file__).parent.parent / "onnxfold" / "target" / "builtin" / "tract.toml"
# A rank often differs by chance, so it is blamed only after this many failures.
FAILURES_TO_BLAME_A_RANK = 3


class Feature(NamedTuple):
    kind: str  # "types", "rank", "attributes" or "inputs"
    name: str = ""
    value: Any = None


class Trial(NamedTuple):
    case: Case
    operator: Operator
    features: frozenset[Feature]
    passed: bool


def features_of(case: Case, node: Node) -> frozenset[Feature]:
    found = {Feature("rank", value=array.ndim) for array in case.inputs[:1]}
    for values, arrays, flags in zip(
        (node.inputs, node.outputs), (case.inputs, case.outputs), data_flags(node.operator), strict=True
    ):
        places = [min(index, len(flags) - 1) for index, value in enumerate(values) if value.name]
        types = [dtypes.from_numpy(a.dtype) for place, a in zip(places, arrays, strict=False) if flags[place]]
        found.update(Feature("types", value=dtypes.name(dtype)) for dtype in types)
    formals = node.operator.schema.inputs if node.operator.schema else []
    found.update(Feature("inputs", formal.name) for index, formal in enumerate(formals) if node.input(index))
    for name, value in ({**node.operator.defaults, **node.attributes}).items():
        items = value if isinstance(value, tuple) else (value,)
        if all(isinstance(item, str) for item in items):
            found.update(Feature("attributes", name, item) for item in items)
        elif value != node.operator.defaults.get(name):
            found.add(Feature("attributes", name))
    return frozenset(found)


def find_causes(trials: list[Trial]) -> tuple[set[Feature], list[str]]:
    """Return the features to blame, and the names of the failures that they leave unexplained."""
    by_name = {trial.case.name: trial.features for trial in trials}
    innocent = {feature for trial in trials if trial.passed for feature in trial.features}
    suspects = {
        trial.case.name: trial.features - by_name.get(trial.case.base, innocent)
        for trial in trials
        if not trial.passed
    }
    blamed: set[Feature] = set()
    for features in sorted(suspects.values(), key=len):
        if not features & blamed:
            blamed.update(feature for feature in features if feature.kind != "rank")
    ranks = Counter(
        feature for features in suspects.values() if not features & blamed for feature in features
    )
    if ranks.total() >= FAILURES_TO_BLAME_A_RANK:
        blamed.update(ranks)
    return blamed, [name for name, features in suspects.items() if not features & blamed]


def conditions(trials: list[Trial], blamed: set[Feature], known_types: set[str]) -> list[str]:
    operator = max((trial.operator for trial in trials), key=lambda op: op.version)
    passing = {feature for trial in trials if trial.passed for feature in trial.features} - blamed
    lines = []
    for kind, name in sorted({feature[:2] for feature in blamed}):
        allowed = {feature.value for feature in passing if feature[:2] == (kind, name)}
        if kind == "types":
            formals = [*operator.schema.inputs, *operator.schema.outputs] if operator.schema else []
            possible = {text[len("tensor(") : -1] for formal in formals for text in formal.types}
            allowed = (known_types & possible) - {feature.value for feature in blamed}
        elif Feature("attributes", name) in blamed:
            allowed = {operator.defaults[name]} if name in operator.defaults else set()
        if kind == "inputs":
            lines.append(f"inputs.{name}.given = false")
        else:
            lines.append(f"{kind}{'.' if name else ''}{name} = {json.dumps(sorted(allowed))}")
    return lines


def target_text(trials: dict[str, list[Trial]]) -> str:
    everything = [trial for group in trials.values() for trial in group]
    known_types = {
        f.value for trial in everything if trial.passed for f in trial.features if f.kind == "types"
    }
    allowed, tables, unexplained = [], [], []
    for name, group in sorted(trials.items()):
        blamed, rest = find_causes(group)
        schema: Any = group[0].operator.schema
        has_body = schema is not None and (schema.has_function or schema.has_context_dependent_function)
        if not any(trial.passed for trial in group) or (has_body and rest):
            continue
        allowed.append(json.dumps(name))
        unexplained += rest
        if lines := conditions(group, blamed, known_types):
            tables += ["", f"[operators.{json.dumps(name) if '::' in name else name}]", *lines]
    passed = sum(trial.passed for trial in everything)
    heading = (
        f"Written by scripts/probe_tract.py; do not edit. tract got {passed} of {len(everything)} one-node "
        f"cases right (onnx {version('onnx')}). These fail, and no condition below rules them out: "
        f"{', '.join(unexplained)}."
    )
    return "\n".join([
        *textwrap.wrap(heading, 110, initial_indent="# ", subsequent_indent="# "),
        "version = 1",
        f'description = "tract {version("tract")} on a CPU, found by probing it."',
        "allow = [",
        *textwrap.wrap(", ".join(allowed) + ",", 110, initial_indent="    ", subsequent_indent="    "),
        "]",
        *tables,
        "",
    ])  # fmt: skip


def main() -> None:
    tract, trials = Tract(), defaultdict(list)
    for case in (*onnx_cases(), *recurrent_cases(), *common_cases()):
        node = next(iter(model_from_proto(case.model).graph))
        trial = Trial(case, node.operator, features_of(case, node), tract.verdict(case) == "right")
        trials[qualified_name(node.operator.domain, node.operator.name)].append(trial)
    DESTINATION.write_text(target_text(trials), encoding="utf-8")
    print(f"Wrote {DESTINATION}")


if __name__ == "__main__":
    main()
