"""What `diff` shows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from onnxfold.report import text
from onnxfold.report.blocks import Block, Items, Line, Table

_ROWS = 20
Data = Mapping[str, Any]


def difference_blocks(found: Data) -> list[Block]:
    if found["same"]:
        return [
            Line(f"{found['a']} and {found['b']} have the same interface, structure and weights.", "good")
        ]
    return [
        *_interface(found["interface"]),
        *_structure(found["structure"]),
        *_weights(found["weights"]),
        Line(f"Equal weights: {found['equal_weights']:,}."),
        Line(f"A ({found['a']}) and B ({found['b']}) differ in: {', '.join(found['differs'])}.", "doubt"),
    ]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], numbers: Sequence[int] = ()) -> Table:
    if len(rows) > _ROWS + 1:
        rows = [*rows[:_ROWS], [f"({len(rows) - _ROWS:,} others in --json)", *[""] * (len(header) - 1)]]
    return Table("", header, rows, numbers)


def _form(port: Data | None) -> str:
    return "-" if port is None else f"{port['type']} {text.shape(port['shape'])}".strip()


def _word(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "-"
    return (
        "-" if value is None else f"{value:.7g}" if isinstance(value, float) else text.plain(str(value), 60)
    )


def _sides(title: str, changes: Sequence[Data], show: Any = _word) -> Table:
    return _table((title, "A", "B"), [(each["name"], show(each["a"]), show(each["b"])) for each in changes])


def _interface(part: Data) -> list[Block]:
    return [
        _sides("Input", part["inputs"], _form),
        _sides("Output", part["outputs"], _form),
        *(Line(f"The {kind} are in another order.") for kind in part["reordered"]),
        _sides("Input with a default", part["inputs_with_defaults"]),
        _sides("Metadata", part["metadata"]),
    ]


def _place(node: Data) -> str:
    return f"{node['name']} (in {node['inside']})" if node["inside"] else str(node["name"])


def _structure(part: Data) -> list[Block]:
    counts = sorted(part["operators"], key=lambda each: -abs(each["a"] - each["b"]))
    operators = [(op["name"], f"{op['a']:,}", f"{op['b']:,}", f"{op['b'] - op['a']:+,}") for op in counts]
    changed = [
        (_place(node), node["operator"], each["name"], _word(each["a"]), _word(each["b"]))
        for node in part["changed"]
        for each in node["changes"]
    ]
    return [
        _sides("Version", part["versions"]),
        _table(("Operator", "A", "B", "Change"), operators, (1, 2, 3)),
        _table(
            ("Node only in A", "Operator"), [(_place(node), node["operator"]) for node in part["removed"]]
        ),
        _table(("Node only in B", "Operator"), [(_place(node), node["operator"]) for node in part["added"]]),
        _table(("Changed node", "Operator", "In", "A", "B"), changed),
        Items(
            "Outputs that come from another node", text.capped([*map(_place, part["rewired_outputs"])], _ROWS)
        ),
        _sides("Changed function", part["functions"]),
    ]


def _weights(part: Data) -> list[Block]:
    def row(change: Data) -> tuple[str, ...]:
        a, b, count = change["a"], change["b"], change["elements"]
        name = a["name"] if a["name"] == b["name"] else f"{a['name']} -> {b['name']}"
        if count is None:
            return name, _form(a), _form(b), "", ""
        return (
            name,
            _form(a),
            _form(b),
            f"{count:,} of {math.prod(a['shape']):,}",
            text.error(change["largest"]),
        )

    def largest_first(weights: Sequence[Data]) -> list[tuple[str, str]]:
        return [(each["name"], _form(each)) for each in sorted(weights, key=lambda w: -math.prod(w["shape"]))]

    changed = sorted(
        part["changed"], key=lambda each: -math.inf if each["largest"] is None else -each["largest"]
    )
    return [
        _table(("Changed weight", "A", "B", "Elements", "Largest change"), [*map(row, changed)], (3, 4)),
        _table(("Weight only in A", "Type"), largest_first(part["removed"])),
        _table(("Weight only in B", "Type"), largest_first(part["added"])),
    ]
