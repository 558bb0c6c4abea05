"""What `bench` shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxfold.report import text
from onnxfold.report.blocks import Block, Line, Table
from onnxfold.report.speed import profile_blocks

_PROFILE_ROWS = 12


def timing_blocks(result: Mapping[str, Any]) -> list[Block]:
    rows = [(model["source"], *_cells(model["load"]), *_cells(model["run"])) for model in result["models"]]
    inputs = [f"{name} {text.shape(shape)}".strip() for name, shape in result["inputs"].items()]
    first, runtime = result["models"][0], result["runtime"]
    threads = text.counted(result["threads"], "thread") if result["threads"] else "default threads"
    profiled = [model for model in result["models"] if model.get("profile")]
    return [
        *(block for m in profiled for block in profile_blocks(m["profile"], m["source"], _PROFILE_ROWS)),
        Table("", ("Model", "Load", "Middle half", "Run", "Middle half"), rows, (1, 2, 3, 4)),
        Line(
            f"Medians of {text.counted(first['load']['count'], 'load')} and "
            f"{text.counted(first['run']['count'], 'run')}. {runtime} {result[runtime]}, "
            f"{result['provider']}, optimizations: {result['level']}, {threads}."
        ),
        Line(f"Inputs: {', '.join(text.capped(inputs, 6))}" if inputs else ""),
        *(Line(f"{m['source']}: {words}.", "doubt") for m in result["models"] if (words := _fallback(m))),
        *(_comparison(verb, ratios) for verb, ratios in (result["speedup"] or {}).items()),
    ]


def _fallback(model: Mapping[str, Any]) -> str | None:
    return (model.get("placement") or {}).get("fallback")


def _cells(times: Mapping[str, float]) -> tuple[str, str]:
    return text.duration(times["median"]), f"{text.duration(times['low'])} to {text.duration(times['high'])}"


def _comparison(verb: str, ratios: Mapping[str, float]) -> Line:
    claim = (
        f"The second {verb}s {ratios['median']:.2f}x as fast ({ratios['low']:.2f}x to {ratios['high']:.2f}x)"
    )
    if ratios["low"] <= 1 <= ratios["high"] or ratios["count"] < 3:
        return Line(f"{claim}, which is within the noise.")
    return Line(f"{claim}.", "good" if ratios["median"] > 1 else "doubt")
