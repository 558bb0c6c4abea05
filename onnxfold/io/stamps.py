"""Tell whether files are still those that a run read or wrote."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from onnxfold.errors import ModelError

Stamp = tuple[int, ...]
Stamps = Mapping[Path, Stamp]  # By absolute path, with its links, so that one that is redirected shows.


class SourceChangedError(ModelError):
    """A file is no longer the one that was loaded. The message names it."""


def stamp_of(status: os.stat_result) -> Stamp:
    """No program can set back the last part, the time of the last change of status."""
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def take_stamps(paths: Iterable[Path]) -> dict[Path, Stamp]:
    """A file that is not there has an empty stamp."""
    stamps: dict[Path, Stamp] = {}
    for path in paths:
        try:
            stamps[path.absolute()] = stamp_of(path.stat())
        except (OSError, ValueError):
            stamps[path.absolute()] = ()
    return stamps


def first_changed(stamps: Stamps, *, status_too: bool = True) -> Path | None:
    """Without `status_too`, new permissions or a new hard link are no change."""
    end = None if status_too else -1
    return next((path for path, now in take_stamps(stamps).items() if now[:end] != stamps[path][:end]), None)


def confirm_unchanged(stamps: Stamps) -> None:
    if path := first_changed(stamps):
        raise SourceChangedError(
            f"{path}: the file changed during the run. Run again once nothing else writes to it."
        )
