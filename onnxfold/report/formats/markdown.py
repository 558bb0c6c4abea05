"""The Markdown report, as GitHub and GitLab show it in a job's summary or a comment."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from onnxfold.report import content
from onnxfold.report.blocks import Block, Items, Line, Table, is_empty
from onnxfold.report.run import Run, message_of, warnings_of
from onnxfold.report.text import capped, plain

ROWS = 30
MAX_MODELS = 1000  # GitHub drops a summary of over 1 MiB.
_MARKS = {"good": "\u2705 ", "doubt": "\u26a0\ufe0f ", "bad": "\u274c "}
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#!]|^[-+=](?!\d|$)|(?<=\d)[.)](?= )")
# No escape stops a bare address, a mention or an emoji's name from being linked or replaced.
_LINKED = re.compile(r"\S*(?:://|www\.|@|#\d|:\w+:)\S*", re.IGNORECASE)


def render(run: Run) -> str:
    if not run.is_batch:
        parts = [
            part
            for model in run.models
            for part in (
                f"## onnxfold {run.command}: {escape(content.title_of(model, run.command))}",
                *_parts(content.document_blocks(model, run.command, ROWS)),
            )
        ]
        return "\n\n".join(parts) + "\n"
    models = run.models
    if hidden := max(len(models) - MAX_MODELS, 0):
        models = sorted(models, key=lambda model: not model["exit_status"])[:MAX_MODELS]
    failures = [f"{model['source']}: {message_of(model)}" for model in models if model["exit_status"]]
    warnings = [f"{model['source']}: {warning}" for model in models for warning in warnings_of(model)]
    warnings += [warning for package in run.packages for warning in package["warnings"]]
    blocks: list[Block] = [
        content.batch_verdict(run),
        Items("Failures", capped(failures, 100)),
        Items("Warnings", capped(warnings, 100)),
        content.batch_table(models),
        *content.package_lists(run, ROWS),
        Line(f"{hidden:,} more are in the JSON and HTML reports." if hidden else ""),
    ]
    return "\n\n".join([f"## onnxfold {run.command}", *_parts(blocks)]) + "\n"


def escape(text: str) -> str:
    """Return Markdown that shows this text and does nothing else, in a table too."""
    text = plain(text).strip()
    pieces, end = [], 0
    for match in _LINKED.finditer(text):
        pieces += [_MARKUP.sub(r"\\\g<0>", text[end : match.start()]), _code(match[0])]
        end = match.end()
    return "".join([*pieces, _MARKUP.sub(r"\\\g<0>", text[end:])])


def _code(word: str) -> str:
    """What would end the span or a table's cell is written between spans."""
    return re.sub(r"([^`|\\]+)|(.)", lambda match: f"`{match[1]}`" if match[1] else f"\\{match[2]}", word)


def _parts(blocks: Iterable[Block]) -> list[str]:
    return [_block(block) for block in blocks if not is_empty(block)]


def _block(block: Block) -> str:
    if isinstance(block, Line):
        return f"{_MARKS[block.tone]}**{escape(block.text)}**" if block.tone in _MARKS else escape(block.text)
    lines = [f"- {escape(item)}" for item in block.items] if isinstance(block, Items) else _table(block)
    return "\n".join([f"### {escape(block.title)}", "", *lines])


def _table(table: Table) -> list[str]:
    def row(cells: Sequence[str], tone: str = "") -> str:
        shown = [f"**{escape(cell)}**" if cell and tone == "title" else escape(cell) for cell in cells]
        return f"| {_MARKS.get(tone, '')}{' | '.join(shown)} |"

    rule = "".join("--:|" if index in table.numbers else "---|" for index in range(len(table.header)))
    tones = [*table.tones, *[""] * (len(table.rows) - len(table.tones))]
    return [row(table.header), f"|{rule}", *map(row, table.rows, tones)]
