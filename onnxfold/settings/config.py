"""The config file: every option of `optimize`, and overrides for the models that match a glob."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxfold.errors import OptionError
from onnxfold.settings.globs import matches
from onnxfold.settings.layers import parse_settings, split_run_options
from onnxfold.settings.options import OPTIONS
from onnxfold.toml import read_toml
from onnxfold.tuples import NamedTuple

VERSION = 1
OWN_FILE = "onnxfold.toml"
PROJECT_FILE = "pyproject.toml"


class Override(NamedTuple):
    globs: tuple[Path, ...]  # Absolute, or of one part, which matches a file's name in any folder.
    settings: Mapping[str, Any]


class Config(NamedTuple):
    """Its settings are parsed, and its paths lead from the current folder."""

    path: Path | None = None
    run: Mapping[str, Any] = {}
    settings: Mapping[str, Any] = {}
    overrides: tuple[Override, ...] = ()

    def layers_for(self, source: Path | None) -> list[Mapping[str, Any]]:
        """Return the general settings, then those of each override that matches, for `options_from`."""
        if source is None:
            return [self.settings]
        # A link is a model of its own name, but its folder can be reached in several ways.
        spellings = (Path(os.path.abspath(source)), Path(os.path.realpath(source.parent), source.name))
        return [
            self.settings,
            *(
                override.settings
                for override in self.overrides
                if any(matches(path, glob) for path in spellings for glob in override.globs)
            ),
        ]


def find_config() -> Config:
    """Read the current folder's config, if it has one."""
    if os.path.lexists(OWN_FILE):
        return load_config(Path(OWN_FILE))
    # Another tool's broken or huge file is no reason to fail, nor to spend time on a parser.
    if os.path.isfile(PROJECT_FILE) and _mentions_us(Path(PROJECT_FILE)):
        return load_config(Path(PROJECT_FILE), required=False)
    return Config()


def _mentions_us(path: Path) -> bool:
    try:
        return "onnxfold" in path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError):
        return True  # Reading it again says why.


def load_config(path: Path, required: bool = True) -> Config:
    table = read_toml(path)
    tools = table.get("tool")
    if isinstance(tools, dict) and "onnxfold" in tools:
        if path.name == OWN_FILE and (stray := [key for key in table if key != "tool"]):
            raise OptionError(f"{path}: {stray[0]!r} lies outside [tool.onnxfold]. Drop that header.")
        table = tools["onnxfold"]
    elif path.name == PROJECT_FILE:
        if required:
            raise OptionError(f"{path}: it has no [tool.onnxfold] table.")
        return Config()
    try:
        return _parse(table, path)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def _parse(table: Any, path: Path) -> Config:
    if not isinstance(table, dict):
        raise OptionError("tool.onnxfold must be a table.")
    table = dict(table)
    version, overrides = table.pop("version", VERSION), table.pop("overrides", [])
    if str(version) != str(VERSION):
        raise OptionError(f"it has version {version!r}, and this onnxfold reads version = {VERSION}.")
    if not isinstance(overrides, list) or not all(isinstance(item, dict) for item in overrides):
        raise OptionError("each override is a table under its own [[overrides]], with two brackets.")
    run, rest = split_run_options(table)
    settings = parse_settings(rest, also_known=["overrides", "version"])
    return Config(
        path,
        _anchored(run, path.parent),
        _anchored(settings, path.parent),
        tuple(_override(number, item, path.parent) for number, item in enumerate(overrides, 1)),
    )


def _override(number: int, table: Mapping[str, Any], folder: Path) -> Override:
    try:
        run, rest = split_run_options(table)
        if run:
            raise OptionError(f"{next(iter(run))!r} holds for the whole run: put it above the first table.")
        globs = rest.pop("match", None)
        settings = parse_settings(rest, also_known=["match"])
        if not globs:
            raise OptionError('it needs the models that it is for, as in match = "npu/*.onnx".')
        texts = [globs] if isinstance(globs, str) else globs
        if not isinstance(texts, list) or not all(isinstance(text, str) and text for text in texts):
            raise OptionError(f"match takes a glob or a list of globs, not {globs!r}.")
    except OptionError as error:
        raise OptionError(f"override {number}: {error}") from None
    return Override(tuple(_anchored_glob(text, folder) for text in texts), _anchored(settings, folder))


def _anchored_glob(text: str, folder: Path) -> Path:
    from glob import escape

    text = text.replace("\\", "/")
    if "/" not in text:
        return Path(text)
    return Path(os.path.normpath(Path(escape(os.path.realpath(folder)), os.path.expanduser(text))))


def _anchored(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths lead from the config's folder."""
    return {name: OPTIONS[name].anchored(value, folder) for name, value in settings.items()}
