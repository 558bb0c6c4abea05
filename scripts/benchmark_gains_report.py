"""Speed, size and error of the tools' results, as Markdown tables and an SVG plot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import geometric_mean, median

from scripts.benchmark_report import replace_part, svg, svg_text, table

START = "<!-- scripts/benchmark_gains.py writes from here -->"
LEAST_ERROR, MOST_ERROR = 1e-4, 10.0  # The ends of the plot. Less than the least is rounding.
# In the order of the tools. The shape tells the maker, and so the plot needs few colours.
_COLOURS = ("#999", "#009e73", "#cc79a7", "#56b4e9", "#0072b2", "#e69f00", "#d55e00", "#e69f00", "#d55e00")
_SHAPES = {
    "onnxfold": "m-5.5 0a5.5 5.5 0 1 0 11 0a5.5 5.5 0 1 0-11 0",
    "onnxruntime": "m-5-5h10v10h-10z",
    "onnxsim": "m0-6.5l6.5 12h-13z",
}


@dataclass
class Gain:
    """One tool on one model. The time and the memory are the tool's, and the rest is of its result."""

    seconds: float
    peak_mib: float
    failure: str = ""
    faster: float = 1.0
    smaller: float = 1.0
    error: float = 0.0
    worst: float = 0.0

    def __str__(self) -> str:
        return self.failure or f"{self.faster:.2f}x / {self.smaller:.2f}x / {percent(self.error)}"


Results = dict[str, dict[str, Gain]]  # By model, then by tool.


def percent(error: float) -> str:
    if math.isinf(error):
        return "inf"
    return "0" if error < LEAST_ERROR else f"{error:.{2 if error < 0.01 else 1 if error < 0.1 else 0}%}"


def tools_of(results: Results) -> list[str]:
    return list(next(iter(results.values())))


def summary(results: Results) -> str:
    """A failure is in no mean, so each row says how many models it covers."""

    def row(tool: str) -> list[str]:
        gains = [tools[tool] for tools in results.values() if not tools[tool].failure]
        return [tool, f"{len(gains)} of {len(results)}", *(_figures(gains) if gains else ["-"] * 7)]

    header = ["Tool", "Models", "Faster", "Slowest", "Smaller", "Median error", "Largest error", "Worst feed"]
    return table([*header, "Longest run"], map(row, tools_of(results)))


def _figures(gains: Sequence[Gain]) -> list[str]:
    return [
        f"{geometric_mean(gain.faster for gain in gains):.2f}x",
        f"{min(gain.faster for gain in gains):.2f}x",
        f"{geometric_mean(gain.smaller for gain in gains):.2f}x",
        percent(median(gain.error for gain in gains)),
        percent(max(gain.error for gain in gains)),
        percent(max(gain.worst for gain in gains)),
        f"{max(gain.seconds for gain in gains):.0f} s",
    ]


def plot(results: Results) -> str:
    """Draw a mark for each result, with both axes logarithmic."""
    left, right, top, bottom = 60, 600, 40, 380
    runs = [(name, *run) for name, tools in results.items() for run in tools.items() if not run[1].failure]
    powers = [math.log2(gain.faster) for *_, gain in runs]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    colours = dict(zip(tools_of(results), _COLOURS, strict=False))

    def x_of(error: float) -> float:
        place = math.log(min(max(error, LEAST_ERROR), MOST_ERROR) / LEAST_ERROR, MOST_ERROR / LEAST_ERROR)
        return round(left + 10 + (right - left - 20) * place, 1)

    def y_of(faster: float) -> float:
        return round(bottom - (bottom - top) * (math.log2(faster) - low) / (high - low), 1)

    def mark(x: float, y: float, tool: str, title: str) -> str:
        shape = next(shape for maker, shape in _SHAPES.items() if tool.startswith(maker))
        paint = f'fill="{colours[tool]}" fill-opacity="0.85" stroke="#fff"'
        return f'<path d="M{x} {y}{shape}" {paint}><title>{escape(title)}</title></path>'

    parts = [
        svg_text(left, 22, "Speed over the source's: a mark for each model. Up and left is better.", "start"),
        svg_text((left + right) / 2, bottom + 38, "Mean relative error on held-out feeds", "middle"),
    ]
    ticks = {LEAST_ERROR: "\u22640.01%", 0.001: "0.1%", 0.01: "1%", 0.02: "2%", 0.05: "5%", 0.2: "20%"}
    for error, label in (ticks | {1.0: "100%", MOST_ERROR: "\u22651000%"}).items():
        parts.append(f'<path d="M{x_of(error)} {top}V{bottom}" stroke="#ddd"/>')
        parts.append(svg_text(x_of(error), bottom + 18, label, "middle"))
    for faster in (2.0**power for power in range(low, high + 1)):
        parts.append(
            f'<path d="M{left} {y_of(faster)}H{right}" stroke="{"#555" if faster == 1 else "#ddd"}"/>'
        )
        parts.append(svg_text(left - 8, y_of(faster) + 4, f"{faster:.3g}x", "end"))
    for index, tool in enumerate(colours):
        y = top + 10 + 22 * index
        parts += [mark(right + 26, y, tool, tool), svg_text(right + 40, y + 4, tool, "start")]
    parts += [mark(x_of(g.error), y_of(g.faster), tool, f"{name}, {tool}: {g}") for name, tool, g in runs]
    return svg(right + 210, bottom + 50, parts)


def write_docs(results: Results, setup: str, page: Path) -> None:
    """Replace the marked part of the page, and write the plot beside it."""
    picture = page.with_name(f"{page.stem}-gains.svg")
    rows = ([tool, *(str(tools[tool]) for tools in results.values())] for tool in tools_of(results))
    sections = [
        setup,
        "Faster and Smaller are geometric means against the source, over the models whose result runs.",
        summary(results),
        f"![The speed of each result against its error]({picture.name})",
        "Each model, as faster / smaller / mean error:",
        table(["Tool", *results], rows),
    ]
    replace_part(page, START, sections)
    picture.write_text(plot(results), encoding="utf-8")
