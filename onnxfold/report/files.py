"""Write a report in the format that its file's suffix names."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from onnxfold.errors import OptionError, OutputError
from onnxfold.report.run import Run
from onnxfold.report.schema import document

_FORMATS = {".md": "markdown", ".xml": "junit", ".html": "page", ".htm": "page"}


def check_report_path(path: Path, used: Iterable[object]) -> None:
    """`used` are the run's models and data, of which some may be paths."""
    if path.suffix.lower() not in (".json", *_FORMATS):
        raise OptionError(
            f"--report {path}: name it .json, .md, .xml (JUnit) or .html, to choose its format."
        )
    files = (os.path.expanduser(item) for item in used if isinstance(item, str | os.PathLike))
    if os.path.realpath(path) in map(os.path.realpath, files):
        raise OptionError(f"--report {path}: that file is a model of this run or its data. Choose another.")
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if os.path.isdir(path):
        raise _unwritable(path, "it is a folder")
    if not os.path.isdir(folder):
        raise _unwritable(path, f"{folder} is not a folder")
    if not os.access(folder, os.W_OK):
        raise _unwritable(path, f"{folder} is read-only")


def write_report(path: Path, run: Run) -> None:
    if name := _FORMATS.get(path.suffix.lower()):
        text = import_module(f"onnxfold.report.formats.{name}").render(run)
    else:
        import json

        text = json.dumps(document(run.models, run.packages), indent=2) + "\n"
    try:
        replace_text(Path(os.path.realpath(path)), text)
    except OSError as error:
        raise _unwritable(path, error.strerror or str(error)) from error


def replace_text(path: Path, text: str) -> None:
    """Write a file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".onnxfold-{os.urandom(8).hex()}.tmp")
    try:
        staged.write_bytes(text.encode())
        os.replace(staged, path)
    finally:
        with suppress(OSError):
            staged.unlink()


def _unwritable(path: Path, cause: str) -> OutputError:
    return OutputError(f"{path}: the report cannot be written: {cause}. Choose another place.")
