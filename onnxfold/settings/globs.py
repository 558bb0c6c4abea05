"""Globs for paths, as `PurePath.full_match` has them from Python 3.13 on, and for the names in a model."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatch, fnmatchcase
from pathlib import Path


def has_wildcards(text: str) -> bool:
    return any(letter in text for letter in "*?[")


def matching_names(glob: str, names: Collection[str]) -> list[str]:
    """A name that exists is no pattern. Brackets are plain too where nothing else fits, as in `x[0]/*`."""
    if glob in names:
        return [glob]
    found = [name for name in names if fnmatchcase(name, glob)]
    return found or [name for name in names if fnmatchcase(name, glob.replace("[", "[[]"))]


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
