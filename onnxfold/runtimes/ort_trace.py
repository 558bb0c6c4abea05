"""Read the trace that onnxruntime's profiler writes."""

from __future__ import annotations

import json
import re
from pathlib import Path

from onnxfold.runtimes import CPU, NodeTime

# It is JSON, with one event to a line, but older versions write names without escapes.
_EVENT = re.compile(
    r'^\{"cat" ?: ?"(?P<kind>\w+)".*?"dur" ?: ?(?P<length>\d+), ?"ts" ?: ?(?P<start>\d+),.*?'
    r'"name" ?: ?"(?P<name>.*?)", ?"args" ?: ?(?P<details>\{[^\n]*\})\},?$',
    re.MULTILINE | re.DOTALL,
)
_OPERATOR = re.compile(r'"op_name" ?: ?"([^"]*)"')
_PROVIDER = re.compile(r'"provider" ?: ?"([^"]*)"')
_SHAPE = re.compile(r'"output_type_shape" ?: ?\[\{"[^"]*":\[([\d,]*)\]')
_KERNEL = "_kernel_time"
_MICROSECOND = 1e-6


def read_trace(path: Path) -> list[list[NodeTime]]:
    """Return the calls of each run. Events come in the order in which they end, so bodies come first."""
    runs: list[list[NodeTime]] = [[]]
    outermost: list[tuple[int, int]] = []  # The start and length of the calls that no later one holds.
    for event in _EVENT.finditer(path.read_text(encoding="utf-8", errors="replace")):
        if (event["kind"], event["name"]) == ("Session", "model_run"):
            runs.append([])
            outermost = []
        elif event["kind"] == "Node" and event["name"].endswith(_KERNEL):
            start, length, inside = int(event["start"]), int(event["length"]), 0
            while outermost and outermost[-1][0] >= start:
                inside += outermost.pop()[1]
            outermost.append((start, length))
            operator, sizes = _OPERATOR.search(event["details"]), _SHAPE.search(event["details"])
            shape = None if sizes is None else [int(size) for size in sizes[1].split(",") if size]
            name, seconds = (
                _unescaped(event["name"].removesuffix(_KERNEL)),
                max(length - inside, 0) * _MICROSECOND,
            )
            provider = found[1] if (found := _PROVIDER.search(event["details"])) else CPU
            runs[-1].append(NodeTime(name, operator[1] if operator else "", seconds, shape, provider))
    return runs[:-1]


def _unescaped(name: str) -> str:
    try:
        return str(json.loads(f'"{name}"')) if "\\" in name else name
    except ValueError:
        return name
