"""Blocks as aligned text. It interprets no markup, and its only escape codes are its own colours."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import zip_longest

from click import style

from onnxfold.report.blocks import Block, Items, Line, Table, Tone, is_empty
from onnxfold.report.text import plain

_COLORS = {"good": "green", "doubt": "yellow", "bad": "red"}
_WIDEST_COLUMN = 60  # A longer cell pushes its own row aside, and not the whole column.


def render(blocks: Iterable[Block]) -> str:
    lines: list[str] = []
    previous: Block | None = None
    for block in blocks:
        if is_empty(block):
            continue
        follows_line = isinstance(block, Line) and block.tone != "title" and isinstance(previous, Line)
        if lines and not follows_line:
            lines.append("")
        lines += _lines(block)
        previous = block
    return "\n".join(lines)


def _lines(block: Block) -> list[str]:
    if isinstance(block, Line):
        return [_toned(plain(block.text), block.tone)]
    if isinstance(block, Items):
        return [_toned(plain(block.title), "title"), *(f"  {plain(item)}" for item in block.items)]
    header, *rows = _aligned(block)
    return [_toned(header, "title"), *(_toned(*pair) for pair in zip_longest(rows, block.tones))]


def _aligned(table: Table) -> list[str]:
    rows = [[plain(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [min(max(map(_width, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]

    def pad(index: int, cell: str) -> str:
        space = " " * (widths[index] - _width(cell))
        return space + cell if index in table.numbers else cell + space

    return ["  ".join(pad(index, cell) for index, cell in enumerate(row)).rstrip() for row in rows]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _toned(text: str, tone: Tone | None) -> str:
    return style(text, fg=_COLORS.get(tone), bold=tone == "title" or None) if tone else text
