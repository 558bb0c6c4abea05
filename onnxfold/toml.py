"""Read config and target files. It imports nothing heavy, as a config is read before all else."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

from onnxfold.errors import OptionError

MAX_TOML_BYTES = 1024 * 1024


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file, or raise an OptionError that names it and the cause."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    file, text = Path(path), ""
    try:
        if file.stat().st_size > MAX_TOML_BYTES:
            raise OptionError(f"{file}: over 1 MiB, which is too large for settings. Is it the right file?")
        text = file.read_text(encoding="utf-8-sig")
        return dict(tomllib.loads(text))
    except OSError as error:
        raise OptionError(f"{file}: cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{file}: not UTF-8 text, which TOML must be. Save it as UTF-8.") from error
    except ValueError as error:
        raise OptionError(f"{file}: not valid TOML: {error}{_quoted_line(text, str(error))}.") from error
    except RecursionError as error:
        raise OptionError(f"{file}: not valid TOML: it is nested too deeply.") from error


def _quoted_line(text: str, error: str) -> str:
    """Quote the line that an error points at, so that a no-break space or a curly quote shows."""
    place = re.search(r"at line (\d+), column \d+\)$", error)
    lines = text.split("\n")
    return (
        f", which reads {lines[int(place[1]) - 1][:100]!a}" if place and int(place[1]) <= len(lines) else ""
    )
