"""Find and read target files."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.target.parsing import BadSettingError, parse_target
from onnxfold.target.target import Target

MAX_TOML_BYTES = 1024 * 1024
_BUILTIN = Path(__file__).with_name("builtin")


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file, or raise an OptionError that names it and the cause."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    file = Path(path)
    try:
        if file.stat().st_size > MAX_TOML_BYTES:
            raise OptionError(f"{file}: over 1 MiB, which is too large for settings. Is it the right file?")
        return dict(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise OptionError(f"{file}: cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{file}: not UTF-8 text, which TOML must be. Save it as UTF-8.") from error
    except ValueError as error:
        raise OptionError(f"{file}: not valid TOML: {error}.") from error
    except RecursionError as error:
        raise OptionError(f"{file}: not valid TOML: it is nested too deeply.") from error


def builtin_targets() -> list[str]:
    """Return the names of the targets that come with onnxfold."""
    return sorted(path.stem for path in _BUILTIN.glob("*.toml"))


def load_target(name_or_path: str | os.PathLike[str]) -> Target:
    """Load a built-in target by its name, or else a target file."""
    names, path = builtin_targets(), Path(name_or_path)
    if name_or_path in names:
        path = _BUILTIN / f"{name_or_path}.toml"
    elif not os.path.exists(path):
        raise OptionError(
            f"The target {os.fspath(name_or_path)!r} is neither a file nor one of {', '.join(names)}."
            f"{did_you_mean(path.name, names)}"
        )
    try:
        return parse_target(read_toml(path), path.stem)
    except BadSettingError as error:
        raise OptionError(f"{path}: {error}") from None
