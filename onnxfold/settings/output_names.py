"""What counts as a batch, and where an output goes when nobody says."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from onnxfold.errors import OptionError
from onnxfold.settings.globs import has_wildcards

OUTPUT_SUFFIX = ".opt.onnx"


def is_glob(source: str) -> bool:
    """A file that exists is no pattern, whatever its name."""
    return has_wildcards(source) and not os.path.lexists(source)


def is_batch(sources: Sequence[str]) -> bool:
    return len(sources) != 1 or os.path.isdir(sources[0]) or is_glob(sources[0])


def default_output(source: Path) -> Path:
    """Return NAME.opt.onnx. A dot in a name that has no suffix, as in `yolo_v1.5`, belongs to the name."""
    has_suffix = source.suffix[1:].isalpha()
    return source.parent / f"{source.stem if has_suffix else source.name}{OUTPUT_SUFFIX}"


def single_output(source: Path, output: str | None) -> Path:
    """Where `output` is a folder the model keeps its name, unless it would then replace its source."""
    if output is None:
        return default_output(source)
    if output in ("", "-"):
        raise OptionError(
            f"The output {output!r} names no file. A model is never written to standard output."
        )
    if not (os.path.isdir(output) or output.endswith(("/", os.sep))):
        return Path(output)
    is_home = os.path.realpath(output) == os.path.realpath(source.parent)
    return Path(output, default_output(source).name if is_home else source.name)
