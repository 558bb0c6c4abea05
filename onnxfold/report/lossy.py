"""The tables of a lossy result. Reports from an older cache lack their fields."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from onnxfold.report import text
from onnxfold.report.blocks import Table, Tone
from onnxfold.report.outputs import main_first
from onnxfold.report.schema import LayerReport, ModelReport


def _error(output: Mapping[str, Any]) -> float:
    return math.inf if output["error"] is None else float(output["error"])


def _share(output: Mapping[str, Any]) -> float:
    return _error(output) / output["budget"] if output["budget"] else 0.0


def largest_budgeted(model: ModelReport) -> float | None:
    accuracy = model.get("accuracy")
    errors = [_error(output) for output in accuracy["outputs"] if output["budget"]] if accuracy else []
    return max(errors, default=None)


def budgeted_error(model: ModelReport) -> str:
    return "" if (error := largest_budgeted(model)) is None else text.percent(error)


def accuracy_table(model: ModelReport, limit: int) -> Table:
    accuracy = model.get("accuracy") or {"outputs": [], "samples": 0, "generated": False}
    fits = len(accuracy["outputs"]) <= limit + 1  # One more takes no more room than the row for the others.
    outputs = main_first(accuracy["outputs"], _share, limit + fits)
    rows = [
        (
            output["name"],
            text.percent(output["error"]),
            text.percent(output["worst"]),
            text.percent(output["budget"]) if output["budget"] else "-",
            "-" if output["cosine"] is None else f"{output['cosine']:.5f}",
            "-" if output["top1"] is None else f"{math.floor(1000 * output['top1']) / 10:g}%",
        )
        for output in outputs
    ]
    tones: list[Tone] = ["bad" if _share(output) > 1 else "" for output in outputs]
    if hidden := len(accuracy["outputs"]) - len(outputs):
        rows.append((f"({hidden:,} others)", "", "", "", "", ""))
    samples = text.counted(accuracy["samples"], "generated sample" if accuracy["generated"] else "sample")
    header = ("Output", "Relative error", "Worst sample", "Budget", "Cosine", "Top-1 agreement")
    return Table(f"Accuracy on {samples}", header, rows, range(1, len(header)), tones)


def form_table(model: ModelReport) -> Table:
    quantization = model.get("quantization")
    forms: dict[str, list[LayerReport]] = {}
    for layer in quantization["layers"] if quantization else ():
        forms.setdefault(layer["form"], []).append(layer)
    rows = [
        (
            form,
            f"{len(layers):,}",
            text.size(sum(layer["bytes_before"] for layer in layers)),
            text.size(sum(layer["bytes_after"] for layer in layers)),
        )
        for form, layers in sorted(forms.items())
    ]
    return Table("Weights by form", ("Form", "Weights", "Before", "After"), rows, (1, 2, 3))
