"""The benchmark's results as Markdown tables and an SVG chart."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import geometric_mean

UNCHECKED, CHECKED, ORT = "onnxfold --no-verify", "onnxfold", "onnxruntime"
SIMPLIFIERS = ("onnxsim", "onnxslim")
PEERS = (*SIMPLIFIERS, ORT)
COLOURS = {UNCHECKED: "#0072b2", CHECKED: "#56b4e9", "onnxsim": "#d55e00", "onnxslim": "#e69f00", ORT: "#777"}
SMALL_MIB = 16  # Below this, start-up is most of the time.
START, END = "<!-- scripts/benchmark.py writes from here -->", "<!-- to here -->"


@dataclass
class Measurement:
    seconds: float
    peak_mib: float
    nodes: int = 0
    unverified: bool = False
    failure: str = ""


@dataclass
class ModelResult:
    name: str
    generated: bool
    nbytes: int
    nodes: int
    tools: dict[str, Measurement]

    def best(self, tools: Iterable[str], figure: str) -> tuple[float, str] | None:
        """Return the lowest figure among the tools that finished, and whose it is."""
        finished = [tool for tool in tools if not self.tools[tool].failure]
        return min(((getattr(self.tools[tool], figure), tool) for tool in finished), default=None)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def ratio(results: list[ModelResult], ours: str, peers: Iterable[str], figure: str) -> str:
    pairs = [(result.best(peers, figure), result.best([ours], figure)) for result in results]
    ratios = [theirs[0] / mine[0] for theirs, mine in pairs if theirs and mine]
    if not ratios:
        return "-"
    return f"{geometric_mean(ratios):.2f}x" + (
        f" ({len(ratios)} models)" if len(ratios) < len(results) else ""
    )


def summary(real: list[ModelResult]) -> str:
    comparisons = [
        ("Time of the faster of onnxsim and onnxslim", SIMPLIFIERS, "seconds"),
        ("Time of onnxruntime's optimizer", (ORT,), "seconds"),
        ("Peak memory of the leaner of onnxsim and onnxslim", SIMPLIFIERS, "peak_mib"),
        ("Peak memory of onnxruntime's optimizer", (ORT,), "peak_mib"),
        ("Nodes left by the best peer on each model", PEERS, "nodes"),
    ]
    rows = [
        [label, *(ratio(real, ours, peers, figure) for ours in (UNCHECKED, CHECKED))]
        for label, peers, figure in comparisons
    ]
    small = [result for result in real if result.nbytes < SMALL_MIB * 2**20]
    label = f"The same, on the {len(small)} models under {SMALL_MIB} MiB"
    rows.insert(1, [label, *(ratio(small, ours, SIMPLIFIERS, "seconds") for ours in (UNCHECKED, CHECKED))])
    intro = f"Geometric means over {len(real)} real models. Above 1, onnxfold is ahead."
    return f"{intro}\n\n{table(['The peer over onnxfold', f'`{UNCHECKED}`', 'With the check'], rows)}"


def figures(
    results: list[ModelResult], figure: str, style: str, column: str, first: Callable[[ModelResult], str]
) -> str:
    tools = [tool for tool in COLOURS if figure != "nodes" or tool != UNCHECKED]

    def cell(result: ModelResult, tool: str) -> str:
        run, best = result.tools[tool], result.best(tools, figure)
        if run.failure or best is None:
            return run.failure
        text = format(getattr(run, figure), style)
        return (f"**{text}**" if text == format(best[0], style) else text) + " (unverified)" * run.unverified

    rows = ([result.name, first(result), *(cell(result, tool) for tool in tools)] for result in results)
    return table(["Model", column, *tools], rows)


def scaling(results: list[ModelResult]) -> str:
    runs = {result.name: result.tools[UNCHECKED] for result in results if not result.tools[UNCHECKED].failure}
    if not {"deep_10k", "deep_100k"} <= runs.keys():
        return ""
    factor = runs["deep_100k"].seconds / runs["deep_10k"].seconds
    return (
        f"Ten times the nodes, from `deep_10k` to `deep_100k`, take `{UNCHECKED}` {factor:.1f} times as long."
    )


def peer_wins(results: list[ModelResult]) -> str:
    """No peer checks its result. onnxruntime beats the checked run too often to list, so that is counted."""

    def wins(ours: str, peers: Iterable[str], figure: str, style: str) -> list[str]:
        pairs = ((each.name, each.best(peers, figure), each.best([ours], figure)) for each in results)
        return [
            f"{name} ({theirs[1]}, {theirs[0]:{style}} to {mine[0]:{style}})"
            for name, theirs, mine in pairs
            if theirs and mine and theirs[0] < mine[0]
        ]

    lines = [f"- **Fewer nodes**: {', '.join(wins(UNCHECKED, PEERS, 'nodes', ',')) or 'on no model'}."]
    for figure, label, style in (("seconds", "Fewer seconds", ".2f"), ("peak_mib", "Fewer MiB", ",.0f")):
        unchecked = ", ".join(wins(UNCHECKED, PEERS, figure, style)) or "on no model"
        count = f"{ORT} on {len(wins(CHECKED, [ORT], figure, style))} of {len(results)} models"
        checked = ", ".join([count, *wins(CHECKED, SIMPLIFIERS, figure, style)])
        lines.append(f"- **{label}** than `{UNCHECKED}`: {unchecked}.")
        lines.append(f"- **{label}** than the default run, with its check: {checked}.")
    lost = [r.name for r in results if r.tools[CHECKED].failure and r.best(PEERS, "seconds")]
    if lost:
        lines.append(f"- **Finished** where onnxfold with its check did not: {', '.join(lost)}.")
    return "\n".join(lines)


def chart(results: list[ModelResult]) -> str:
    """Draw one row for each model, with a dot for each tool's time on a logarithmic axis."""
    left, right, top, row = 140, 760, 58, 22
    bottom = top + row * len(results)
    times = [run.seconds for result in results for run in result.tools.values() if not run.failure] or [1]
    low, high = math.floor(math.log10(min(times))), math.floor(math.log10(max(times))) + 1

    def x_of(seconds: float) -> float:
        return round(left + (right - left) * (math.log10(seconds) - low) / (high - low), 1)

    def dot(x: float, y: float, tool: str) -> str:
        return f'<circle cx="{x}" cy="{y}" r="5.5" fill="{COLOURS[tool]}" fill-opacity="0.9"/>'

    parts = [
        svg_text(left, 20, "Seconds for the whole process (logarithmic; no dot for a failed run)", "start")
    ]
    x = left + 6.0
    for tool in COLOURS:
        parts += [dot(x, 40, tool), svg_text(x + 10, 44, tool, "start")]
        x += 40 + 7 * len(tool)
    for tick in [step * 10.0**power for power in range(low, high) for step in (1, 2, 5)] + [10.0**high]:
        parts.append(f'<path d="M{x_of(tick)} {top}V{bottom}" stroke="#ddd"/>')
        parts.append(svg_text(x_of(tick), bottom + 16, f"{tick:g}", "middle"))
    for index, result in enumerate(results):
        y = top + row * (index + 0.5)
        parts += [
            svg_text(left - 12, y + 4, result.name, "end"),
            f'<path d="M{left} {y}H{right}" stroke="#eee"/>',
        ]
        parts += [dot(x_of(run.seconds), y, tool) for tool, run in result.tools.items() if not run.failure]
    return svg(right + 30, bottom + 28, parts)


def svg_text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="#222">{escape(words)}</text>'


def svg(width: int, height: int, parts: Iterable[str]) -> str:
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def replace_part(page: Path, start: str, sections: Iterable[str]) -> None:
    """Replace what lies between this mark and the next end mark. A page without it gets it appended."""
    before, _, rest = (page.read_text(encoding="utf-8") if page.exists() else "").partition(start)
    body = "\n\n".join([start, *filter(None, sections), END])
    page.write_text(before + body + (rest.partition(END)[2] or "\n"), encoding="utf-8")


def write_docs(results: list[ModelResult], setup: str, page: Path) -> None:
    """Replace the marked part of the page, and write the chart beside it."""
    results = sorted(results, key=lambda result: result.generated)
    picture = page.with_suffix(".svg")

    def size(result: ModelResult) -> str:
        return f"{result.nbytes / 2**20:,.1f}"

    sections = [
        "## The optimizer's time, memory and nodes",
        setup,
        summary([result for result in results if not result.generated]),
        f"![The time that each tool takes on each model]({picture.name})",
        "### Seconds",
        figures(results, "seconds", ".2f", "File MiB", size),
        scaling(results),
        "### Peak memory in MiB",
        figures(results, "peak_mib", ",.0f", "File MiB", size),
        "### Nodes",
        figures(results, "nodes", ",", "Source", lambda result: f"{result.nodes:,}"),
        "### Where a peer wins",
        peer_wins(results),
    ]
    replace_part(page, START, sections)
    picture.write_text(chart(results), encoding="utf-8")
