"""Match a path against a glob, as `PurePath.full_match` does from Python 3.13 on."""

from __future__ import annotations

from fnmatch import fnmatch
from pathlib import Path


def matches(path: Path, glob: Path) -> bool:
    """Tell whether a glob takes in the path or a folder above it. One of a single part is for the name."""
    if len(glob.parts) == 1 and not glob.is_absolute():
        return fnmatch(path.name, glob.name)
    parts = path.parts
    reached = {0}  # How many of the path's parts the glob so far can account for.
    for pattern in glob.parts:
        if pattern == "**" and reached:
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {done + 1 for done in reached if done < len(parts) and fnmatch(parts[done], pattern)}
    return bool(reached)
