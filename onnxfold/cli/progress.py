"""A line on the terminal that shows how long work is going."""

from __future__ import annotations

import sys
import threading
import time
from typing import TYPE_CHECKING

import click

from onnxfold.cli.console import is_terminal
from onnxfold.report.text import plain

if TYPE_CHECKING:
    from rich.console import RenderableType

# Importing rich would be a good part of a short run, which needs no progress anyway.
DELAY_SECONDS = 1.5
_BAR_WIDTH = 24


class ProgressLine:
    """A context manager. It leaves nothing on the screen. Piped, only a batch shows: a line a model."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._is_live = not quiet and is_terminal(sys.stderr)
        self._state: tuple[str, int, int] = ("starting", 0, 0)
        self._started = time.monotonic()
        self._finished = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)

    def __enter__(self) -> ProgressLine:
        if self._is_live:
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        if self._is_live:
            self._painter.join()

    def show(self, activity: str) -> None:
        self._state = (activity, 0, 0)

    def show_batch(self, done: int, total: int, news: str) -> None:
        self._state = (news, done, total)
        if not (self._quiet or self._is_live):
            click.echo(f"[{done}/{total}] {plain(news)}", err=True)

    def _paint(self) -> None:
        if self._finished.wait(DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.live import Live

        with Live(
            console=Console(stderr=True), get_renderable=self._line, transient=True, redirect_stdout=False
        ):
            self._finished.wait()

    def _line(self) -> RenderableType:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        activity, done, total = self._state
        counts = f"{done}/{total}  " if total else ""
        text = f"{counts}{time.monotonic() - self._started:.0f} s  {plain(activity)}"
        line = Table.grid(padding=(0, 2), expand=True)
        line.add_column(width=_BAR_WIDTH)
        line.add_column(ratio=1, no_wrap=True)
        line.add_row(ProgressBar(total or None, done, _BAR_WIDTH), Text(text))
        return line
