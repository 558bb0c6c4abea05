"""Write to the terminal. Results go to standard output; warnings and errors to standard error."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TextIO

import click

from onnxfold.errors import OutputError
from onnxfold.report.text import plain

if TYPE_CHECKING:
    from onnxfold.report.blocks import Block


def print_blocks(blocks: Iterable[Block]) -> None:
    from onnxfold.report.formats.terminal import render

    if text := render(blocks):
        _print(text)


def print_json(data: Any) -> None:
    import json

    _print(json.dumps(data, indent=2))


def _print(text: str) -> None:
    try:
        click.echo(text, color=_has_color(sys.stdout))
    except BrokenPipeError:  # A reader such as `head` has had enough, which changes no exit status.
        _give_up_on(sys.stdout)
    except OSError as error:
        _give_up_on(sys.stdout)
        raise OutputError(f"standard output cannot be written: {error.strerror}.") from error


def _give_up_on(stream: TextIO) -> None:
    """What is still buffered would fail again as the program ends, and change its exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_traceback(error: BaseException) -> None:
    import traceback

    traceback.print_exception(error)


def print_error(message: str) -> None:
    _print_labelled("error", "red", message)


def print_warning(message: str) -> None:
    _print_labelled("warning", "yellow", message)


def _print_labelled(label: str, color: str, message: str) -> None:
    line = f"{click.style(f'{label}:', fg=color, bold=True)} {plain(message)}"
    try:
        click.echo(line, err=True, color=_has_color(sys.stderr))
    except OSError:  # The exit status is all that is left to tell how it went.
        _give_up_on(sys.stderr)


def is_terminal(stream: Any) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def _has_color(stream: Any) -> bool:
    return not os.environ.get("NO_COLOR") and (is_terminal(stream) or bool(os.environ.get("FORCE_COLOR")))
