"""The tables and lists that tell how a run went. `limit` caps rows: the JSON report always has them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from onnxfold.report import text
from onnxfold.report.blocks import Block, Items, Line, Table, Tone
from onnxfold.report.lossy import accuracy_table, budgeted_error, form_table
from onnxfold.report.outputs import main_first
from onnxfold.report.run import Command, Run, describe_rollback, message_of, tone_of
from onnxfold.report.schema import ModelReport, Remark
from onnxfold.report.speed import speed_blocks

TERMINAL_ROWS = 16
_NAMES_SHOWN = 3


def terminal_blocks(run: Run) -> list[Block]:
    """The verdict comes last, where the eye is. Warnings and errors are left to standard error."""
    if run.is_batch:
        return [batch_table(run.models), *package_lists(run, TERMINAL_ROWS // 2), batch_verdict(run)]
    (model,) = run.models
    if model["nodes_after"] is None or model["status"] == "error":
        return []
    differs = model["status"] == "mismatch" or run.command == "verify"
    return [
        operator_table(model, run.command, TERMINAL_ROWS),
        pass_table(model),
        form_table(model),
        *([output_table(model, TERMINAL_ROWS)] if differs else []),
        accuracy_table(model, TERMINAL_ROWS // 2),
        *lists_of(model, TERMINAL_ROWS // 2, with_covered=run.command == "verify"),
        *speed_blocks(model),
        verdict(model),
        runtime_line(model),
        Line(first_difference(model)),
        Line(delivery(model, run.command)),
    ]


def headline(model: ModelReport, command: Command) -> list[Line]:
    cause = message_of(model) if model["exit_status"] else ""
    return [
        verdict(model),
        runtime_line(model),
        *map(Line, (cause, first_difference(model), delivery(model, command))),
    ]


def verdict(model: ModelReport) -> Line:
    """A failure's cause is not in it, as each view has its own place for that."""
    if model["exit_status"]:
        return Line(model["status"], "bad")
    error = f"; largest error {found}" if (found := largest_error(model)) else ""
    return Line(f"{model['status']}: {message_of(model).rstrip('.')}{error}", tone_of(model))


def largest_error(model: ModelReport) -> str:
    """Under a budget, it is the error that the budget is about."""
    check = model["check"]
    return budgeted_error(model) or (text.error(check["largest_error"]) if check and check["outputs"] else "")


def runtime_line(model: ModelReport) -> Line:
    """Other outcomes come as an error or a warning."""
    found = model["runtime"]
    return Line(found["summary"], "good") if found and found["status"] == "right" else Line("")


def first_difference(model: ModelReport) -> str:
    name = model["check"] and model["check"]["first_difference"]
    return f"The models first part at {name!r}." if name and model["status"] == "mismatch" else ""


def delivery(model: ModelReport, command: Command) -> str:
    if command == "verify":
        return ""
    if model["output"] is None:
        return "No model was written."
    if model["cached"]:
        return f"{model['output']} is up to date."
    return f"Wrote {model['output']} in {model['seconds']:.2f} s."


def operator_table(model: ModelReport, command: Command, limit: int) -> Table:
    """The largest changes come first. Operators past the limit share a row, so that the columns add up."""
    before, after = model["operators_before"], model["operators_after"]
    counts = {name: (before.get(name, 0), after.get(name, 0)) for name in {**before, **after}}
    names = sorted(counts, key=lambda name: (-abs(counts[name][0] - counts[name][1]), -counts[name][0], name))
    shown, rest = (names, []) if len(names) <= limit + 1 else (names[:limit], names[limit:])
    pairs = [(name, *counts[name]) for name in shown]
    if rest:
        sums = (sum(counts[name][0] for name in rest), sum(counts[name][1] for name in rest))
        pairs.append((f"({len(rest):,} others)", *sums))
    rows = [
        (name, f"{old:,}", f"{new:,}", f"{new - old:+,}" if new != old else "") for name, old, new in pairs
    ]
    tones: list[Tone] = [""] * len(rows)
    nodes = (model["nodes_before"], model["nodes_after"])
    sizes = (model["bytes_before"], model["bytes_after"])
    rows.append(("Nodes", text.count(nodes[0]), text.count(nodes[1]), text.change(*nodes)))
    rows.append(("Bytes", text.count(sizes[0]), text.count(sizes[1]), text.change(*sizes)))
    if model["opset_before"] != model["opset_after"]:
        rows.append(("Opset", text.count(model["opset_before"]), text.count(model["opset_after"]), ""))
    tones += ["title" for _ in rows[len(tones) :]]
    sides = ("A", "B") if command == "verify" else ("Before", "After")
    header = ("Operator", *sides, "Change")
    return Table("Operators", header, rows if nodes[1] is not None else [], (1, 2, 3), tones)


def pass_table(model: ModelReport) -> Table:
    rows = [(name, f"{count:,}") for name, count in Counter(model["rewrites"]).most_common()]
    return Table("Rewrites by pass", ("Pass", "Rewrites"), rows, (1,))


def output_table(model: ModelReport, limit: int) -> Table:
    outputs = model["check"]["outputs"] if model["check"] else []
    hidden = max(len(outputs) - limit, 0)
    outputs = main_first(outputs, share_of_tolerance, limit)
    rows = [(item["name"], text.error(item["error"]), text.error(item["tolerance"])) for item in outputs]
    over: Tone = "bad" if model["status"] == "mismatch" else "doubt"
    tones = [over if share_of_tolerance(item) > 1 else "" for item in outputs]
    if hidden:
        rows.append((f"({hidden:,} others)", "", ""))
    return Table("Outputs", ("Output", "Error", "Tolerance"), rows, (1, 2), tones)


def share_of_tolerance(output: Mapping[str, float | None]) -> float:
    error, tolerance = output["error"], output["tolerance"]
    if error is None or not tolerance:
        return 0.0 if error == 0 else float("inf")
    return error / tolerance


def lists_of(model: ModelReport, limit: int, with_covered: bool = True) -> list[Items]:
    check = model["check"] or {}
    lists = {
        "Not met": grouped(model["violations"]),
        "Rolled back": [describe_rollback(item) for item in model["rolled_back"]],
        "Spelt otherwise for the runtime": (model["runtime"] or {}).get("respelt", []),
        "The check covered": check.get("covered", []) if with_covered else [],
        "The check did not cover": check.get("not_covered", []),
        "Left alone": [f"{source}: {line}" for source, line in _by_source(model["left_alone"])],
        "Notes": model["notes"],
    }
    return [Items(title, text.capped(items, limit)) for title, items in lists.items()]


def grouped(remarks: Iterable[Remark]) -> list[str]:
    return [line for _, line in _by_source(remarks)]


def _by_source(remarks: Iterable[Remark]) -> list[tuple[str, str]]:
    """Return a line for each reason, with the first few of its nodes."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for remark in remarks:
        nodes = groups.setdefault((remark["source"], remark["operator"], remark["reason"]), [])
        nodes += filter(None, [remark["node"]])
    lines = []
    for (source, operator, reason), nodes in groups.items():
        names = ", ".join(text.capped([repr(node) for node in nodes], _NAMES_SHOWN))
        lines.append((source, f"{reason} ({f'{operator} {names}'.strip()})" if nodes else reason))
    return lines


def batch_table(models: Sequence[ModelReport]) -> Table:
    rows = [
        (
            model["source"],
            model["status"],
            text.count(model["nodes_before"]),
            text.count(model["nodes_after"]),
            text.change(model["nodes_before"], model["nodes_after"]),
            text.size(model["bytes_before"]),
            text.size(model["bytes_after"]),
            largest_error(model) or "-",
            "cached" if model["cached"] else f"{model['seconds']:.1f} s",
        )
        for model in models
    ]
    header = ("Model", "Status", "Nodes", "After", "Change", "Size", "After", "Error", "Time")
    tones = ["" if (tone := tone_of(model)) == "good" else tone for model in models]
    return Table("Models", header, rows, range(2, len(header)), tones)


def package_lists(run: Run, limit: int) -> list[Items]:
    lists = []
    for package in run.packages:
        groups = {"Copied": package["copied"]}
        for name, reason in package["left_out"].items():
            groups.setdefault(f"Left out ({reason})", []).append(name)
        lines = [f"{what}: {', '.join(text.capped(names, limit))}" for what, names in groups.items() if names]
        lists.append(Items(f"Other files of {package['source']}", lines))
    if len(lists) > limit + 1:
        lists[limit:] = [Items("Other folders", [f"{len(lists) - limit:,} more, which a JSON report lists"])]
    return lists


def batch_verdict(run: Run) -> Line:
    statuses = Counter(model["status"] for model in run.models)
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    cached = sum(model["cached"] for model in run.models)
    tones = {tone_of(model) for model in run.models}
    return Line(
        f"{text.counted(len(run.models), 'model')}: {counts}" + (f" ({cached:,} cached)" if cached else ""),
        "bad" if "bad" in tones else "doubt" if "doubt" in tones else "good",
    )


def document_blocks(model: ModelReport, command: Command, limit: int) -> list[Block]:
    """All about one model, for a report that is read from the top."""
    return [
        *headline(model, command),
        Items("Warnings", text.capped(model["warnings"], limit)),
        operator_table(model, command, limit),
        pass_table(model),
        *speed_blocks(model),
        form_table(model),
        output_table(model, limit),
        accuracy_table(model, limit),
        *lists_of(model, limit),
    ]


def title_of(model: ModelReport, command: Command) -> str:
    return (
        f"{model['source']} and {model['output']}"
        if command == "verify" and model["output"]
        else model["source"]
    )
