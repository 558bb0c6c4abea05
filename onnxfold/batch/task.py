"""One model's work, as it travels to a worker process on this machine or another."""

from __future__ import annotations

from pathlib import Path

from onnxfold.pipeline import Options
from onnxfold.tuples import NamedTuple


class Task(NamedTuple):
    source: Path
    output: Path
    options: Options
    folder: str  # The current folder, from which relative paths lead.
    timeout: float
    entry: Path | None = None  # Where the cache records the finished work, if it does.
    key: str = ""  # Stands for all but files that the result depends on.
