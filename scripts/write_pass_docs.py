"""Write docs/passes.md from the registry. Run it from the checkout: python -m scripts.write_pass_docs"""

from __future__ import annotations

import json
from dataclasses import fields
from itertools import groupby
from pathlib import Path

from onnxfold.pipeline.selection import FLAGS, all_passes
from onnxfold.rewrite import ANY_OPERATOR, Pass, Phase
from onnxfold.rewrite.registry import name_of, summary_of

PAGE = Path(__file__).parent.parent / "docs" / "passes.md"
MAX_OPERATORS_SHOWN = 6
INTRODUCTION = """# Passes

<!-- Written by `python -m scripts.write_pass_docs`. Edit the rules' docstrings, not this page. -->

Passes start in the order of this page, and their rules stay active to the end. Every run but
`--only none` also removes dead nodes and unused initializers.

| To | Use |
|---|---|
| Add, drop or pick passes | `--enable`, `--disable`, `--only` |
| Reorder them | `pipeline = [...]` in the [config](config.md) |
| Set a pass's options | `[passes.NAME]` in the config |
| Exempt nodes from folding and every other rule | `--keep-nodes`, `--keep-ops` |
"""
PHASES = {
    Phase.EDIT: "Edit",
    Phase.SIMPLIFY: "Simplify",
    Phase.OPSET: "Convert the opset",
    Phase.LOWER: "Lower",
    Phase.FUSE: "Fuse",
    Phase.COMPACT: "Compact",
    Phase.TUNE: "Tune",
    Phase.FIT: "Fit the ranks",
    Phase.PRECISION: "Change the precision",
}


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def operators_cell(operators: tuple[str, ...]) -> str:
    names = sorted("any" if op == ANY_OPERATOR else op for op in operators)
    more = len(names) - MAX_OPERATORS_SHOWN
    return ", ".join(names[:MAX_OPERATORS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def section(definition: Pass) -> list[str]:
    state = "On by default." if definition.default else "Off by default."
    if definition.name in FLAGS:
        state = f"Turned on by {FLAGS[definition.name]}."
    lines = ["", f"### `{definition.name}`", "", f"{definition.summary} {state}"]
    lines += ["", row("Rule", "Tried on", "What it does"), "|---|---|---|"]
    lines += [row(f"`{name_of(s)}`", "the whole graph", summary_of(s)) for s in definition.steps if s.__doc__]
    lines += [row(f"`{r.name}`", operators_cell(r.operators), r.summary) for r in definition.rules]
    options = (
        [item for item in fields(definition.options) if "help" in item.metadata] if definition.options else []
    )
    if options:
        lines += ["", row("Option", "Default", "Meaning"), "|---|---|---|"]
        lines += [
            row(f"`{item.name.replace('_', '-')}`", f"`{json.dumps(item.default)}`", item.metadata["help"])
            for item in options
        ]
    return lines


def page() -> str:
    ours = [p for p in all_passes() if all(r.function.__module__.startswith("onnxfold.") for r in p.rules)]
    lines = [INTRODUCTION.rstrip()]
    for phase, passes in groupby(ours, key=lambda definition: definition.phase):
        lines += ["", f"## {PHASES[phase]}"]
        lines += [line for definition in passes for line in section(definition)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
