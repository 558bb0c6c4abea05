"""The page's plots: where the time goes, and each layer's precision and error."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from onnxfold.report import text
from onnxfold.report.blocks import Table, Tone
from onnxfold.report.formats.markup import card, folded, paired_bars, safe, table_of
from onnxfold.report.schema import LayerReport, Quantization, SpeedReport
from onnxfold.report.speed import profile_blocks

if TYPE_CHECKING:
    from onnxfold.verification.profile import Profile

_OPERATORS = 12
_NODES = 15
MAX_LAYERS = 500  # Each gets two pixels.


def time_plot(speed: SpeedReport | None) -> str:
    """Both sides share a scale, so that a shorter bar is less time and not a smaller share."""
    if not speed or not (before := speed["profile_before"]) or not (after := speed["profile_after"]):
        return ""
    old, new = ({item["operator"]: item["seconds"] for item in side["operators"]} for side in (before, after))
    times = [(name, old.get(name, 0.0), new.get(name, 0.0)) for name in old | new]
    times.sort(key=lambda row: -max(row[1:]))
    if len(rest := times[_OPERATORS:]) > 1:
        times[_OPERATORS:] = [(f"({len(rest):,} others)", sum(r[1] for r in rest), sum(r[2] for r in rest))]
    times.append(("All", before["seconds"], after["seconds"]))
    rows = [(name, *(text.duration(time) if time else "-" for time in pair)) for name, *pair in times]
    tones: list[Tone] = ["" for _ in rows[:-1]]
    table = Table("", ("Operator", "Before", "After"), rows, (1, 2), [*tones, "title"])
    bars = [paired_bars(first, second, max(times[-1][1:])) for _, first, second in times]
    legend = _legend([("before", "Before"), ("after", "After")])
    note = "The runtime's own optimizer left these operators. Profiling adds to each node's time."
    return card(
        "Where the time goes",
        f'{legend}<div class="plot">{table_of(table, bars)}</div>'
        f"<p><small>{note}</small></p>{_slowest_nodes(before, 'before')}{_slowest_nodes(after, 'after')}",
    )


def _slowest_nodes(profile: Profile, side: str) -> str:
    *_, nodes = profile_blocks(profile | {"nodes": profile["nodes"][:_NODES]}, side, _NODES)
    return folded(f"The slowest nodes {side}", table_of(nodes)) if isinstance(nodes, Table) else ""


def layer_plot(quantization: Quantization | None) -> str:
    """A column for each layer: its height is the error, and its colour and foot are the form."""
    if not quantization or not quantization["layers"]:
        return ""
    layers = _largest(quantization["layers"])
    most = max(layer["error"] or 0.0 for layer in layers)
    columns = "".join(
        f'<span class="form-{safe(layer["form"])}" title="{safe(_tooltip(layer))}">'
        f'<i style="height:{(layer["error"] or 0) / (most or 1):.1%}"></i></span>'
        for layer in layers
    )
    axis = f"<small>{text.percent(most) if most else ''}</small><small>0</small>"
    forms = sorted({layer["form"] for layer in layers})
    notes = ["A column's height is what that layer alone adds to an output's relative error."]
    if unmeasured := sum(layer["error"] is None for layer in layers):
        notes.append(f"It was not measured for {text.counted(unmeasured, 'layer')}.")
    if len(layers) < len(quantization["layers"]):
        notes.append(f"These are the largest {len(layers):,} of {len(quantization['layers']):,} layers.")
    if speedup := quantization["speedup"]:
        notes.append(f"The model runs {speedup:.2f}x as fast as the exact result.")
    return card(
        "Precision and error of each layer",
        _legend((f"form-{form}", form) for form in forms)
        + f'<div class="layers"><div class="axis">{axis}</div><div class="stacks">{columns}</div></div>'
        + f"<p><small>{' '.join(notes)}</small></p>"
        + folded("The layers as a table", table_of(_layer_table(layers))),
    )


def _largest(layers: Sequence[LayerReport]) -> list[LayerReport]:
    """They keep their order."""
    by_size = sorted(range(len(layers)), key=lambda index: -layers[index]["bytes_before"])
    return [layers[index] for index in sorted(by_size[:MAX_LAYERS])]


def _error(layer: LayerReport) -> str:
    return (
        "not measured" if layer["error"] is None else text.percent(layer["error"]) if layer["error"] else "0"
    )


def _tooltip(layer: LayerReport) -> str:
    return f"{layer['weight']} ({layer['operator']}): {layer['form']}, error {_error(layer)}"


def _layer_table(layers: Sequence[LayerReport]) -> Table:
    rows = [
        (
            layer["weight"],
            layer["operator"],
            text.shape(layer["shape"]),
            layer["form"],
            _error(layer),
            text.size(layer["bytes_before"]),
            text.size(layer["bytes_after"]),
            layer["reason"],
        )
        for layer in layers
    ]
    header = ("Weight", "Operator", "Shape", "Form", "Error", "Before", "After", "Why it stays")
    return Table("", header, rows, (4, 5, 6))


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    """Each entry is a CSS class and a label."""
    keys = "".join(f'<span class="{safe(kind)}"><i></i>{safe(label)}</span>' for kind, label in entries)
    return f'<p class="legend">{keys}</p>'
