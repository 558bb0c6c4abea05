"""Blocks as HTML. Whatever comes from a model goes through `safe`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from onnxfold.report.blocks import Block, Items, Line, Table, is_empty
from onnxfold.report.text import plain

UNBROKEN = 48  # Letters in a cell that stays on one line: enough for any operator with its domain.


def safe(value: str) -> str:
    return escape(plain(value))


def sections(blocks: Iterable[Block]) -> str:
    return "".join(section(block) for block in blocks)


def section(block: Block, bars: Sequence[str] = ()) -> str:
    if is_empty(block):
        return ""
    if isinstance(block, Line):
        return f'<section class="{block.tone}">{safe(block.text)}</section>\n'
    if isinstance(block, Items):
        return card(block.title, f"<ul>{''.join(f'<li>{safe(item)}</li>' for item in block.items)}</ul>")
    return card(block.title, table_of(block, bars))


def card(title: str, inner: str) -> str:
    return f"<section><h2>{safe(title)}</h2>{inner}</section>\n"


def folded(summary: str, inner: str) -> str:
    return f"<details><summary>{safe(summary)}</summary>{inner}</details>"


def table_of(table: Table, bars: Sequence[str] = ()) -> str:
    """`bars` fill one more column."""

    def cells(tag: str, row: Sequence[str], bar: str) -> str:
        shown = "".join(
            f"<{tag}{cell_class(table, index, cell)}>{safe(cell)}</{tag}>" for index, cell in enumerate(row)
        )
        return shown + (f'<{tag} class="bars">{bar}</{tag}>' if bars else "")

    tones = dict(enumerate(table.tones))
    rows = "".join(
        f'<tr class="{tones.get(index, "")}">{cells("td", row, bars[index] if bars else "")}</tr>'
        for index, row in enumerate(table.rows)
    )
    return f"<table><thead><tr>{cells('th', table.header, '')}</tr></thead><tbody>{rows}</tbody></table>"


def cell_class(table: Table, column: int, cell: str) -> str:
    is_long = len(cell) > (UNBROKEN // 2 if " " in cell else UNBROKEN)  # A sentence may wrap sooner.
    return ' class="number"' if column in table.numbers else ' class="long"' * is_long


def paired_bars(before: float, after: float, most: float) -> str:
    return "".join(
        f'<i class="{side}" style="width:{value / (most or 1):.1%}"></i>'
        for side, value in (("before", before), ("after", after))
    )
