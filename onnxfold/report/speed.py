"""What the views show of a result's speed, of tuning, and of a profile."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from onnxfold.report import text
from onnxfold.report.blocks import Block, Line, Table, Tone
from onnxfold.report.schema import ModelReport, SpeedReport, Tuning

if TYPE_CHECKING:
    from onnxfold.verification.profile import Profile

_INPUTS_SHOWN = 4


def speed_blocks(model: ModelReport) -> list[Block]:
    tuning, speed = model.get("tuning"), model.get("speed")  # A cached report may be older than these.
    return [*(_tuning_blocks(tuning) if tuning else []), *([_speed_line(speed)] if speed else [])]


def _tuning_blocks(tuning: Tuning) -> list[Block]:
    trials = [trial for trial in tuning["trials"] if trial["outcome"] != "untried"]
    untried = len(tuning["trials"]) - len(trials)
    rows = [
        (
            trial["alternative"],
            "-" if trial["speedup"] is None else f"{trial['speedup']:.2f}x",
            "-" if trial["noise"] is None else f"{trial['noise']:.1%}",
            ": ".join(filter(None, [trial["outcome"], trial["reason"]])),
        )
        for trial in trials
    ]
    if untried:
        rows.append((f"({untried:,} untried)", "-", "-", "the time was up; --tune-seconds gives more"))
    tones: list[Tone] = ["good" if trial["outcome"] == "kept" else "" for trial in trials]
    tones += ["doubt"] if untried else []
    lines = [(line,) for line in config_lines(tuning["config"])]
    return [
        Table("Tuning", ("Alternative", "Speed", "Noise", "Outcome"), rows, (1, 2), tones),
        Table("Config", ("Config for the same result without timing",), lines),
    ]


def config_lines(config: Mapping[str, Any]) -> list[str]:
    """Return TOML. JSON spells these values alike, and dotted keys fit under any header."""
    passes = config.get("passes", {})
    pairs = [(key, value) for key, value in config.items() if key != "passes"]
    pairs += [(f"passes.{name}.{key}", value) for name in passes for key, value in passes[name].items()]
    return [f"{key} = {json.dumps(value)}" for key, value in pairs]


def against_source(speed: SpeedReport) -> str:
    doubt = "one race" if speed["noise"] is None else f"noise: {speed['noise']:.0%}"
    return f"{speed['speedup']:.2f}x as fast as the source ({doubt})"


def _speed_line(speed: SpeedReport) -> Line:
    inputs = [f"{name} {text.shape(shape)}" for name, shape in speed["inputs"][0].items()]
    more = f", and {text.counted(len(speed['inputs']) - 1, 'more size')}" if len(speed["inputs"]) > 1 else ""
    on = f", on {', '.join(text.capped(inputs, _INPUTS_SHOWN))}{more}" if inputs else ""
    return Line(
        f"Runs {against_source(speed)}: "
        f"{text.duration(speed['seconds_before'])} before and {text.duration(speed['seconds_after'])} after, "
        f"in {speed['runtime']} with {text.counted(speed['threads'], 'thread')}{on}."
    )


def profile_blocks(profile: Profile, label: str, limit: int) -> list[Block]:
    """Whatever is past the limit shares a row, so that the columns add up."""
    operators = [(item["operator"], f"{item['nodes']:,}") for item in profile["operators"]]
    nodes = [
        (item["name"], item["operator"], text.shape(item["shape"]), f"{item['calls']:,}")
        for item in profile["nodes"]
    ]

    def table(kind: str, header: tuple[str, ...], cells: list[Any], seconds: list[float]) -> Table:
        if len(cells) > limit + 1:
            cells = [*cells[:limit], (f"({len(cells) - limit:,} others)", *[""] * (len(header) - 1))]
            seconds = [*seconds[:limit], sum(seconds[limit:])]
        rows = [
            (*row, text.duration(time), f"{time / (profile['seconds'] or 1):.1%}")
            for row, time in zip(cells, seconds, strict=True)
        ]
        numbers = range(len(header) - 1, len(header) + 2)
        return Table(f"Time by {kind}", (*header, "Time", "Share"), rows, numbers)

    return [
        Line(f"{label}: each node's best of {text.counted(profile['runs'], 'run')}", "title"),
        table("operator", ("Operator", "Nodes"), operators, [i["seconds"] for i in profile["operators"]]),
        table(
            "node", ("Node", "Operator", "Output", "Calls"), nodes, [i["seconds"] for i in profile["nodes"]]
        ),
    ]
