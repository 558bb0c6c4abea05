"""Find and read target files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.target.target import BUILTIN, DEFAULT_TARGET, Target
from onnxfold.toml import read_toml

PROBED = BUILTIN / "probed"  # As `onnxfold probe` wrote them.


def builtin_targets() -> list[str]:
    """Return the names of the targets that come with onnxfold."""
    return sorted(path.stem for path in BUILTIN.glob("*.toml"))


def load_target(name_or_path: str | os.PathLike[str]) -> Target:
    """Load a built-in target by its name, or else a target file."""
    names, path = builtin_targets(), Path(name_or_path)
    is_builtin = name_or_path in names
    if is_builtin:
        probed = PROBED / f"{name_or_path}.toml"
        path = probed if probed.exists() else BUILTIN / probed.name
    elif not os.path.exists(path):
        raise OptionError(
            f"The target {os.fspath(name_or_path)!r} is neither a file nor one of {', '.join(names)}."
            f"{did_you_mean(path.name, names)}"
        )
    return _read(path, check_names=not is_builtin)


def stated_part(runtime: str) -> Target:
    """Load what the built-in target of a runtime states by hand."""
    return _read(BUILTIN / f"{runtime}.toml", check_names=False)


def _read(path: Path, check_names: bool) -> Target:
    from onnxfold.target.parsing import BadSettingError, parse_target

    try:
        return parse_target(read_toml(path), path.stem, check_names)
    except BadSettingError as error:
        raise OptionError(f"{path}: {error}") from None


def chosen_target(name_or_path: str | None, deny: Sequence[str]) -> Target:
    """Return the target that `--target` and `--deny` describe together."""
    target = DEFAULT_TARGET if name_or_path is None else load_target(name_or_path)
    if not deny:
        return target
    from onnxfold.target.parsing import BadSettingError, operator_name

    try:
        denied = target.denied | set(map(operator_name, deny))
    except BadSettingError as error:
        raise OptionError(f"--deny {error}") from None
    name = "--deny" if name_or_path is None else f"{target.name} with --deny"
    return replace(target, name=name, denied=denied, is_gate=True)
