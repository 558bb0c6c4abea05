"""Make sure that writing an output harms nothing else."""

from __future__ import annotations

import os
from pathlib import Path

from onnxfold.errors import OutputError
from onnxfold.io.names import is_utf8
from onnxfold.ir import Model

_MAX_LINKS = 40


def replaces_source(model: Model, output: Path) -> bool:
    return model.path is not None and _leads_through(model.path, output)


def check_output(model: Model, output: Path) -> None:
    _check_is_file(output)
    if not replaces_source(model, output) and any(_leads_through(f, output) for f in model.weight_files):
        raise OutputError("it holds the source's weights. Choose another output.")


def check_data_output(model: Model, output: Path, data: Path) -> None:
    if not is_utf8(data.name):
        raise OutputError("a name that is not UTF-8 cannot refer to external data. Choose another output.")
    _check_is_file(data)
    sources = (
        [] if model.path is None or replaces_source(model, output) else [model.path, *model.weight_files]
    )
    if any(_leads_through(file, data) for file in sources):
        raise OutputError(
            f"its weights would replace {data.name!r}, which belongs to the source {model.path}. "
            "Choose another output."
        )


def _check_is_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or a pipe"
        raise OutputError(f"{path.name or str(path)!r} is {kind}, not a file. Choose another output.")


def _leads_through(path: Path, entry: Path) -> bool:
    """Tell whether renaming over `entry` would change what `path` opens. A hard link is left whole."""
    try:
        for _ in range(_MAX_LINKS):
            same_file = os.path.samestat(path.lstat(), entry.lstat())
            if same_file and (entry.lstat().st_nlink == 1 or _is_same_name(path, entry)):
                return True
            if not path.is_symlink():
                break
            path = path.parent / path.readlink()
    except OSError:  # There is no such entry yet.
        pass
    return False


def _is_same_name(a: Path, b: Path) -> bool:
    return a.name.casefold() == b.name.casefold() and a.parent.samefile(b.parent)
