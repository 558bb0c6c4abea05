"""Find the other models that depend on a file, which a save must then leave as it is."""

from __future__ import annotations

import filecmp
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from onnx import TensorProto

from onnxfold.errors import ModelError
from onnxfold.io.read.file_types import SIGNATURE_BYTES, is_binary_model
from onnxfold.io.read.parsing import parse_file
from onnxfold.io.read.tensor_search import find_tensors
from onnxfold.io.stamps import Stamp, stamp_of
from onnxfold.io.text_formats import text_format_of
from onnxfold.io.write.staging_folder import PREFIX

_MAX_LINKS = 40
# Outside the output's own folder. The parent may be a home folder, with millions of files under it.
_MAX_ENTRIES = 20_000


def leads_through(path: Path, entry: Path) -> bool:
    """Tell whether renaming over `entry` would change what `path` opens. A hard link is left whole."""
    with suppress(OSError, ValueError):  # There is no such entry yet.
        for _ in range(_MAX_LINKS):
            same_file = os.path.samestat(path.lstat(), entry.lstat())
            if same_file and (entry.lstat().st_nlink == 1 or _is_same_name(path, entry)):
                return True
            if not path.is_symlink():
                break
            path = path.parent / path.readlink()
    return False


def _is_same_name(a: Path, b: Path) -> bool:
    return a.name.casefold() == b.name.casefold() and a.parent.samefile(b.parent)


def looks_like_model(path: Path) -> bool:
    """Judge by the first bytes, since a backup may have any name."""
    try:
        if not path.is_file() or not path.stat().st_size:
            return False
        with path.open("rb") as file:
            head = file.read(SIGNATURE_BYTES)
    except OSError:
        return path.suffix.lower() == ".onnx"
    if text_format_of(path):
        return re.search(rb"ir_version|irVersion", head) is not None
    return path.suffix.lower() == ".onnx" or is_binary_model(head)


def weights_of(model: Path) -> list[Path] | None:
    """Return the weight files that a file names, whether they exist or not; None if it cannot be read."""
    if not looks_like_model(model):
        return []
    try:
        return [model.parent / location for location in _locations(model, stamp_of(model.stat()))]
    except (ModelError, OSError):
        return None if os.path.lexists(model) else []


@lru_cache(maxsize=4096)  # A batch asks about the same models for each of its outputs.
def _locations(model: Path, stamp: Stamp) -> frozenset[str]:
    return frozenset(
        os.fsdecode(entry.value)
        for tensor, _ in find_tensors(parse_file(model).proto)
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    )


def models_that_need(is_needed: Callable[[Path], bool], output: Path) -> Iterator[Path]:
    """Yield the models, but for the output and links to it, that name such a weight file or may do so."""
    home = output.parent
    for model in _files_around(home):
        if (weights := weights_of(model)) is None and model.parent != home:
            continue
        if weights and not any(map(os.path.lexists, weights)) and _is_copy(model, output):
            weights = weights_of(output)  # A backup without weights works again once it is copied back.
        if (weights is None or any(map(is_needed, weights))) and not leads_through(model, output):
            yield model


def _is_copy(model: Path, output: Path) -> bool:
    try:
        return filecmp.cmp(model, output, shallow=False)
    except OSError:
        return False


def _files_around(home: Path) -> Iterator[Path]:
    """Yield every file of a folder, then those with .onnx in their names above it, below it and beside it."""
    yield from home.iterdir()
    real = Path(os.path.realpath(home))
    for folder in real.parents:
        yield from _named_like_models(islice(_entries(folder), _MAX_ENTRIES))
    yield from _named_like_models(islice(_entries_below(real, skipped=None), _MAX_ENTRIES))
    yield from _named_like_models(islice(_entries_below(real.parent, skipped=real), _MAX_ENTRIES))


def _named_like_models(entries: Iterator[os.DirEntry[str]]) -> Iterator[Path]:
    return (Path(entry) for entry in entries if ".onnx" in entry.name.lower())


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith(PREFIX))


def _entries_below(top: Path, skipped: Path | None) -> Iterator[os.DirEntry[str]]:
    """Yield what the folders in `top` hold, the shallowest first."""
    pending = deque(entry for entry in islice(_entries(top), _MAX_ENTRIES) if entry.path != str(skipped))
    while pending:
        if (folder := pending.popleft()).is_dir(follow_symlinks=False):
            for entry in _entries(folder.path):
                pending.append(entry)
                yield entry
