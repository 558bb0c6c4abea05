"""Find the files of external data, and keep a model from naming files that are not its own."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from onnxfold.errors import ModelError
from onnxfold.io.read.file_types import SIGNATURE_BYTES, is_lfs_pointer
from onnxfold.io.read.source_file import FileRange, SourceFile
from onnxfold.io.stamps import Stamp

_ALLOW = "If you trust the model, pass --allow-outside-weights."
_MAX_DIGITS = 19


class WeightFiles:
    """The weight files of the model at `model_path`, which is None for a model in memory."""

    def __init__(self, model_path: Path | None, allow_outside: bool) -> None:
        self._folder = None if model_path is None else model_path.absolute().parent
        self._allow_outside = allow_outside
        self._by_location: dict[str, SourceFile] = {}
        self._by_real_path: dict[str, SourceFile] = {}
        self.paths: dict[Path, Stamp] = {}  # The names that the model uses, in order.

    def range_of(self, tensor: TensorProto, nbytes: int | None) -> FileRange:
        """Return where an external tensor lies. `nbytes` is what its dims need, where that is known."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        file = self._by_location.get(location) or self._open(location, tensor.name)
        offset, length = (_number(tensor, key, entries.get(key) or "0") for key in ("offset", "length"))
        # Runtimes read a length of 0 as none given.
        length = length or (max(file.size - offset, 0) if nbytes is None else nbytes)
        if offset + length > file.size:
            if is_lfs_pointer(FileRange(file, 0, file.size).first(SIGNATURE_BYTES).read()):
                raise ModelError(f"its weight file {location!r} is a Git LFS pointer. Run `git lfs pull`.")
            raise ModelError(
                f"its weight file {location!r} is truncated: it has {file.size:,} bytes, and the tensor "
                f"{tensor.name!r} needs {offset + length:,}. Download or copy it again."
            )
        return FileRange(file, offset, length)

    def _open(self, location: str, tensor_name: str) -> SourceFile:
        if self._folder is None:
            raise ModelError(
                f"the tensor {tensor_name!r} is in external data that is not loaded. "
                "Pass the model's path, or load it with its external data."
            )
        if not location or "\0" in location:
            raise ModelError(f"the external tensor {tensor_name!r} names no file. Export the model again.")
        path = self._folder / location
        try:
            if not self._allow_outside:
                _check_inside(self._folder, location)
            file = SourceFile(path)
        except FileNotFoundError:
            raise ModelError(f"its weight file {location!r} is missing. Put it beside the model.") from None
        except OSError as error:
            raise ModelError(f"its weight file {location!r} cannot be read: {error.strerror}.") from None
        self.paths.setdefault(path, file.stamp)
        self._by_location[location] = self._by_real_path.setdefault(file.path, file)
        return self._by_location[location]


def _number(tensor: TensorProto, key: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS):
        raise ModelError(
            f"the tensor {tensor.name!r} has the invalid {key} {text[:40]!r}. Export the model again."
        )
    return int(text)


def _check_inside(folder: Path, location: str) -> None:
    # A Windows path has an anchor wherever a POSIX path has one, and for drives too.
    if PureWindowsPath(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",):
        raise ModelError(f"the weight location {location!r} is outside the model's folder. {_ALLOW}")
    home = Path(os.path.realpath(folder))
    target = Path(os.path.realpath(folder / location))
    if not any(target.is_relative_to(allowed) for allowed in [home, *blob_folders(home)]):
        raise ModelError(
            f"its weight file {location!r} is a link to {str(target)!r}, outside the model's folder. {_ALLOW}"
        )


def blob_folders(folder: Path) -> list[Path]:
    """In a Hugging Face cache, the files under REPO/snapshots/REVISION are links into REPO/blobs.

    Those may be links in turn, into the blobs that all the repositories of the cache share.
    """
    repos = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    caches = [repo.parent for repo in repos if repo.name.startswith(("models--", "datasets--", "spaces--"))]
    return [owner / "blobs" for owner in repos + caches]
