"""What a view shows, apart from its format. Text here is raw: each format makes it harmless."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from onnxfold.tuples import NamedTuple

Tone = Literal["", "title", "good", "doubt", "bad"]


class Line(NamedTuple):
    text: str
    tone: Tone = ""


class Table(NamedTuple):
    """A table without rows is not shown."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int] = ()  # The columns that are aligned to the right.
    tones: Sequence[Tone] = ()  # One for each row, if any.


class Items(NamedTuple):
    """A list without items is not shown."""

    title: str
    items: Sequence[str]


Block = Line | Table | Items


def is_empty(block: Block) -> bool:
    if isinstance(block, Line):
        return not block.text
    return not (block.rows if isinstance(block, Table) else block.items)
