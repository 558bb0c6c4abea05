"""The HTML report: one file, which loads nothing and runs no script but its own."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from math import inf
from pathlib import Path
from typing import Any

from onnxfold.report import content, text
from onnxfold.report.blocks import Items, Line, Table
from onnxfold.report.formats.drawing import draw_rewrite
from onnxfold.report.formats.markup import cell_class, paired_bars, safe, section, sections
from onnxfold.report.formats.plots import layer_plot, time_plot
from onnxfold.report.lossy import accuracy_table, budgeted_error, form_table, largest_budgeted
from onnxfold.report.run import Command, Run, tone_of
from onnxfold.report.schema import ModelReport
from onnxfold.report.speed import speed_blocks
from onnxfold.version import __version__

ROWS = 200
MAX_DRAWN_MODELS = 100  # In a larger batch, the drawings would make the page slow to open.


def render(run: Run) -> str:
    script = _asset("page.js")
    digest = b64encode(sha256(script.encode()).digest()).decode()
    if run.is_batch:
        title, body = text.counted(len(run.models), "model"), _batch(run)
    else:
        title = ", ".join(content.title_of(model, run.command) for model in run.models)
        body = "".join(_model(model, run.command, drawn=True) for model in run.models)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>onnxfold: {safe(title)}</title>
<style>{_asset("page.css")}</style>
</head>
<body>
<header><p>onnxfold {__version__} &middot; {run.command}</p><h1>{safe(title)}</h1></header>
<main>{body}</main>
<script>{script}</script>
</body>
</html>
"""


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _batch(run: Run) -> str:
    table = content.batch_table(run.models)
    header = "".join(
        f'<th{cell_class(table, index, name)}><button type="button">{name}</button></th>'
        for index, name in enumerate(table.header)
    )
    rows, details = [], []
    drawn = len(run.models) <= MAX_DRAWN_MODELS
    for number, (model, cells) in enumerate(zip(run.models, table.rows, strict=True)):
        name, status, *figures = map(safe, cells)
        badge = f'<span class="badge {tone_of(model)}">{status}</span>'
        numbers = "".join(
            f'<td class="number" data-key="{"" if key is None else key}">{cell}</td>'
            for cell, key in zip(figures, _sort_keys(model), strict=True)
        )
        link = f'<td{cell_class(table, 0, cells[0])}><a href="#model-{number}">{name}</a></td>'
        rows.append(f"<tr>{link}<td>{badge}</td>{numbers}</tr>")
        details.append(
            f"<details{' open' if model['exit_status'] else ''}><summary>{name} {badge}</summary>"
            f'<div id="model-{number}">{_model(model, run.command, drawn)}</div></details>\n'
        )
    return (
        f"{_banner([content.batch_verdict(run)])}"
        f'<section><table class="sortable"><thead><tr>{header}</tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></section>\n{_packages(run)}{''.join(details)}"
    )


def _packages(run: Run) -> str:
    errors = [line for package in run.packages for line in package["errors"]]
    warnings = [line for package in run.packages for line in package["warnings"]]
    lists = [Items("Errors", text.capped(errors, ROWS)), Items("Warnings", text.capped(warnings, ROWS))]
    return sections([*lists, *content.package_lists(run, ROWS)])


def _sort_keys(model: ModelReport) -> list[float | str | None]:
    before, after, check = model["nodes_before"], model["nodes_after"], model["check"]
    if (error := largest_budgeted(model)) is None and check:
        error = inf if check["largest_error"] is None and check["outputs"] else check["largest_error"]
    return [
        before,
        after,
        after / before if before and after is not None else None,
        model["bytes_before"],
        model["bytes_after"],
        "Infinity" if error == inf else error,
        0 if model["cached"] else model["seconds"],
    ]


def _model(model: ModelReport, command: Command, drawn: bool) -> str:
    remarks = [Items("Warnings", text.capped(model["warnings"], ROWS)), *content.lists_of(model, ROWS)]
    operators = content.operator_table(model, command, ROWS)
    left = section(operators, _operator_bars(model, operators))
    right = sections([content.output_table(model, ROWS // 8), *remarks, content.pass_table(model)])
    return (
        _banner(content.headline(model, command))
        + _figures(model)
        + section(accuracy_table(model, ROWS // 8))
        + _columns(time_plot(model.get("speed")), sections(speed_blocks(model)))
        + layer_plot(model.get("quantization"))
        + _columns(section(form_table(model)) + left, right)
        + (_rewrites(model) if drawn else "")
    )


def _columns(left: str, right: str) -> str:
    return (
        f'<div class="columns"><div>{left}</div><div>{right}</div></div>' if left and right else left + right
    )


def _banner(lines: Sequence[Line]) -> str:
    rest = "".join(f"<p>{safe(line.text)}</p>" for line in lines[1:] if line.text)
    return f'<div class="verdict {lines[0].tone}"><strong>{safe(lines[0].text)}</strong>{rest}</div>\n'


def _figures(model: ModelReport) -> str:
    if model["nodes_after"] is None:
        return ""
    nodes = model["nodes_before"], model["nodes_after"]
    sizes = model["bytes_before"], model["bytes_after"]
    figures = [
        ("Nodes", f"{text.count(nodes[0])} &rarr; {text.count(nodes[1])}", text.change(*nodes)),
        ("Size", f"{text.size(sizes[0])} &rarr; {text.size(sizes[1])}", text.change(*sizes)),
    ]
    if speed := model.get("speed"):
        times = f"{text.duration(speed['seconds_before'])} &rarr; {text.duration(speed['seconds_after'])}"
        figures.append(("One run", times, f"{speed['speedup']:.2f}x as fast"))
    if error := budgeted_error(model):
        figures.append(("Relative error", error, ""))
    if rules := model["rules"]:
        figures.append(("Rewrites", f"{sum(rules.values()):,}", f"by {text.counted(len(rules), 'rule')}"))
    tiles = "".join(
        f"<div><dt>{name}</dt><dd>{value} <small>{note}</small></dd></div>" for name, value, note in figures
    )
    return f'<dl class="figures">{tiles}</dl>\n'


def _operator_bars(model: ModelReport, table: Table) -> list[str]:
    before, after = model["operators_before"], model["operators_after"]
    most = max([1, *before.values(), *after.values()])
    return [paired_bars(before.get(row[0], 0), after.get(row[0], 0), most) for row in table.rows]


def _rewrites(model: ModelReport) -> str:
    samples = sorted(model["samples"], key=lambda sample: -model["rules"].get(sample["rule"], 0))
    cards = "".join(_card(sample, model["rules"].get(sample["rule"], 1)) for sample in samples)
    return f'<h2>The first rewrite of each rule</h2><div class="rewrites">{cards}</div>\n' if cards else ""


def _card(sample: Mapping[str, Any], count: int) -> str:
    before, after = draw_rewrite(sample)
    return (
        f"<figure><figcaption><b>{safe(sample['rule'])}</b> "
        f"<small>{safe(sample['pass'])}, {text.counted(count, 'time')}</small></figcaption>"
        f'<div><div class="before">{before}</div><span>&rarr;</span>'
        f'<div class="after">{after}</div></div></figure>\n'
    )
