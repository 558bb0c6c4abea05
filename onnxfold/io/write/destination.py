"""Make sure that writing an output harms nothing else."""

from __future__ import annotations

import os
import stat
from itertools import chain, count
from pathlib import Path

from onnxfold.errors import OutputError
from onnxfold.io.read.utf8_names import is_utf8
from onnxfold.io.write.neighbours import leads_through, looks_like_model, models_that_need, weights_of
from onnxfold.io.write.staging_folder import PREFIX
from onnxfold.ir import Model
from onnxfold.ir.tensor import CHUNK_BYTES
from onnxfold.tuples import NamedTuple

# Programs choose their reader by these, and would fail on ONNX.
_OTHER_FORMATS = frozenset({
    ".bz2", ".engine", ".gguf", ".gz", ".h5", ".keras", ".mlmodel", ".mlpackage", ".mnn", ".npy", ".npz",
    ".ort", ".pt", ".pth", ".rknn", ".safetensors", ".tar", ".tflite", ".tgz", ".trt", ".xz", ".zip", ".zst",
})  # fmt: skip


class WeightPlace(NamedTuple):
    path: Path
    is_there: bool  # The file already holds these very bytes.
    is_named: bool  # The old output reads it, or may do so.


def replaces_source(model: Model, output: Path) -> bool:
    return model.path is not None and leads_through(model.path, output)


def check_output(model: Model, output: Path) -> None:
    _check_is_file(output)
    if output.suffix.lower() in _OTHER_FORMATS:
        raise OutputError(f"{output.suffix} stands for another format than ONNX. Name the output .onnx.")
    if any(leads_through(file, output) for file in model.weight_files) and not replaces_source(model, output):
        raise OutputError("it holds the source's weights. Choose another output.")
    if output.is_file() and output.stat().st_size and not looks_like_model(output):
        for other in filter(weights_of, models_that_need(lambda file: leads_through(file, output), output)):
            raise OutputError(f"it holds the weights of {other}. Choose another output.")


def usual_weight_file(output: Path) -> Path:
    return output.parent / f"{output.name}.data"


def wanted_weight_file(model: Model, output: Path) -> Path:
    """Keep the name by which clients, scripts and `.gitattributes` know the source's weights."""
    usual = usual_weight_file(output)
    if model.path is None or not model.weight_files:
        return usual
    # transformers.js fetches this name, whatever the model says.
    if model.path.name == output.name and f"{output.name}_data" in (f.name for f in model.weight_files):
        return output.parent / f"{output.name}_data"
    if len(model.weight_files) > 1 or not replaces_source(model, output):
        return usual
    (file,) = model.weight_files
    home, folder = (Path(os.path.realpath(path.parent)) for path in (output, file))
    if folder.name.startswith(PREFIX) or not folder.is_relative_to(home) or leads_through(file, output):
        return usual
    location = folder.relative_to(home) / file.name
    can_move_there = folder.stat().st_dev == home.stat().st_dev and os.access(folder, os.W_OK)
    return output.parent / location if can_move_there and is_utf8(str(location)) else usual


def check_data_output(data: Path) -> None:
    if not is_utf8(data.name):
        raise OutputError("a name that is not UTF-8 cannot refer to external data. Choose another output.")
    _check_is_file(data)


def place_weights(model: Model, output: Path, staged: Path, wanted: Path) -> WeightPlace:
    """Take the first of `wanted`, NAME.data, NAME.1.data and so on that costs no other model its weights."""
    old = weights_of(output)
    has_weights = any(not file.parent.name.startswith(PREFIX) for file in old or ())
    is_apart = model.path is not None and not replaces_source(model, output)
    sources = [model.path, *model.weight_files] if model.path and is_apart else []
    numbered = (output.parent / f"{output.name}.{number}.data" for number in count(1))
    names = chain([wanted, usual_weight_file(output)], numbered)
    while True:
        path = next(names)
        is_named = old is None or any(file == path or leads_through(file, path) for file in old)
        if not os.path.lexists(path):
            return WeightPlace(path, False, is_named)
        # An output that keeps its weights elsewhere has left this file to another model.
        is_foreign = _has_other_names(output, path) if is_named else has_weights or looks_like_model(path)
        if not (is_foreign or path.is_dir() or any(leads_through(file, path) for file in sources)):
            is_there = _holds_the_same(path, staged)
            if is_there or not _is_needed(path, output):
                return WeightPlace(path, is_there, is_named)


def _is_needed(weights: Path, output: Path) -> bool:
    try:
        return any(models_that_need(lambda file: leads_through(file, weights), output))
    except OSError:  # The folder cannot be listed.
        return True


def _has_other_names(output: Path, weights: Path) -> bool:
    """Tell whether a hard link, wherever it lies, keeps the old model but not its weights."""
    return output.lstat().st_nlink > weights.lstat().st_nlink


def _holds_the_same(path: Path, staged: Path) -> bool:
    """A link does not count, since onnx refuses to read weights through one."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1 or status.st_size != staged.stat().st_size:
        return False
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as old, staged.open("rb") as new:
        return all(chunk == old.read(len(chunk)) for chunk in iter(lambda: new.read(CHUNK_BYTES), b""))


def _check_is_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or a pipe"
        raise OutputError(f"{path.name or str(path)!r} is {kind}, not a file. Choose another output.")
