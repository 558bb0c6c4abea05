"""What `inspect` shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxfold.report import text
from onnxfold.report.blocks import Block, Items, Line, Table
from onnxfold.report.content import grouped
from onnxfold.report.schema import Remark

_ROWS = 40


def inspection_blocks(model: Mapping[str, Any]) -> list[Block]:
    if "matching_nodes" in model:
        return [*_nodes(model), *(_target(**model["target"]) if model["target"] else [])]
    flops = model["flops_by_operator"]
    operators = [
        (name, f"{count:,}", text.scaled(flops[name], "FLOP") if flops.get(name) else "")
        for name, count in model["operators"].items()
    ]
    metadata = [f"{key}: {text.plain(value, 100)}" for key, value in model["metadata"].items()]
    return [
        Table("", ("Model", model["source"]), [row for row in _summary(model) if row[1]]),
        _ports("Input", model["inputs"]),
        _ports("Output", model["outputs"]),
        Table("", ("Operator", "Nodes", "Work"), operators, (1, 2)),
        Items("Metadata", text.capped(metadata, _ROWS)),
        Items("Notes", _notes(model)),
        *(_target(**model["target"]) if model["target"] else []),
    ]


def overview_blocks(models: Sequence[Mapping[str, Any]]) -> list[Block]:
    """A row for each of many models."""
    header = ["Model", "Opset", "Inputs", "Outputs", "Nodes", "Size", "Parameters", "FLOPs"]
    header += ["Target"] * any(model["target"] for model in models)
    rows = [
        [
            model["source"],
            text.count(model["opsets"].get("ai.onnx")),
            *map(text.count, (len(model["inputs"]), len(model["outputs"]), model["nodes"])),
            text.size(model["bytes"]),
            text.count(model["parameters"]),
            _flops(model),
            *(["not met" if model["target"]["violations"] else "met"] if model["target"] else []),
        ]
        for model in models
    ]
    assumed = any(model["flops_at_size_one"] for model in models)
    return [
        Table("", header, rows, range(1, len(header))),
        Line("FLOPs are for a size of 1 in each dynamic dim." if assumed else ""),
        *(block for model in models if model.get("matching_nodes") for block in _nodes(model)),
    ]


def _nodes(model: Mapping[str, Any]) -> list[Block]:
    """Nothing is left out here: the glob is what narrows it."""
    nodes, rows = model["matching_nodes"], []
    for node in nodes:
        first = [node["name"] + (f" (in {node['inside']})" if node["inside"] else ""), node["operator"]]
        for side, values in (("in", node["inputs"]), ("out", node["outputs"])):
            for value in values:
                remark = " constant" * value["constant"] + " as declared" * value["declared"]
                rows.append(
                    [
                        *first,
                        side,
                        value["name"],
                        value["type"],
                        (text.shape(value["shape"]) + remark).strip(),
                    ]
                )
                first = ["", ""]
    hint = "" if nodes else " A glob must match a whole name, as '*attn*' does."
    return [
        Table("", ("Node", "Operator", "", "Value", "Type", "Shape"), rows),
        Line(f"{model['source']}: {text.counted(len(nodes), 'matching node')}.{hint}"),
    ]


def _flops(model: Mapping[str, Any]) -> str:
    return ("at least " if model["flops_uncounted"] else "") + text.scaled(model["flops"], "FLOP")


def _summary(model: Mapping[str, Any]) -> list[tuple[str, str]]:
    files = len(model["weight_files"])
    weights = ", ".join(f"{text.size(size)} {dtype}" for dtype, size in model["weight_bytes"].items())
    return [
        ("Producer", model["producer"]),
        ("IR version", str(model["ir_version"])),
        ("Opsets", ", ".join(f"{domain} {version}" for domain, version in model["opsets"].items())),
        ("Nodes", text.count(model["nodes"])),
        ("Functions", text.count(model["functions"]) if model["functions"] else ""),
        (
            "Bytes",
            text.count(model["bytes"]) + (f", with {text.counted(files, 'weight file')}" if files else ""),
        ),
        ("Parameters", text.count(model["parameters"]) + (f" ({weights})" if weights else "")),
        ("FLOPs", _flops(model)),
    ]


def _ports(kind: str, ports: Sequence[Mapping[str, Any]]) -> Table:
    rows = [(port["name"], port["type"], text.shape(port["shape"])) for port in ports[:_ROWS]]
    if len(ports) > _ROWS:
        rows.append((f"({len(ports) - _ROWS:,} others)", "", ""))
    return Table("", (kind, "Type", "Shape"), rows)


def _notes(model: Mapping[str, Any]) -> list[str]:
    notes = []
    if names := model["flops_at_size_one"]:
        notes.append(
            f"FLOPs are for a size of 1 in {', '.join(text.capped(names, 5))}. "
            "--dim and --input-shape give others."
        )
    if uncounted := [f"{count:,} {name}" for name, count in model["flops_uncounted"].items()]:
        notes.append(
            f"FLOPs leave out what has an unknown shape or cost: {', '.join(text.capped(uncounted, 5))}."
        )
    if defaults := model["inputs_with_defaults"]:
        notes.append(f"Initializers that are also inputs: {len(defaults):,}.")
    return notes


def _target(name: str, violations: Sequence[Mapping[str, str]]) -> list[Block]:
    if not violations:
        return [Line(f"The target {name} is met.", "good")]
    remarks = [
        Remark(source=name, node=v["node"], operator=v["operator"], reason=v["reason"]) for v in violations
    ]
    return [
        Items(f"What {name} lacks", text.capped(grouped(remarks), _ROWS)),
        Line(f"The target {name} is not met. `onnxfold optimize --target` lowers what it can.", "bad"),
    ]
