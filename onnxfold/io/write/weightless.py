"""A stand-in for a model file that lets onnxruntime map the weights where they lie."""

from __future__ import annotations

import os
from pathlib import Path

from onnx import ModelProto

from onnxfold.collector import collector_paused
from onnxfold.io.read.file_tensor import FileTensor, is_shape_operand, set_location
from onnxfold.io.read.parsing import errors_naming, parse_file
from onnxfold.io.read.tensor_reader import TensorReader, inline
from onnxfold.io.read.tensor_search import Place, find_tensors
from onnxfold.io.read.utf8_names import is_utf8
from onnxfold.io.read.weight_files import WeightFiles
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.tuples import NamedTuple

# Small tensors are not worth a mapping each, until together they weigh this much.
_INLINE_BUDGET = 64 * 1024 * 1024


class Weightless(NamedTuple):
    """`proto` is the caller's to edit. Its external data, if any, leads from `folder`."""

    proto: ModelProto
    folder: str | None


def weightless_proto(path: str | os.PathLike[str], *, allow_outside_weights: bool = False) -> Weightless:
    """Read a model file, turning large payloads into ranges of the files that hold them."""
    path = Path(path)
    with errors_naming(path), collector_paused():
        parsed = parse_file(path)
        reader = TensorReader(parsed.markers, WeightFiles(path, allow_outside_weights))
        mapped: list[FileTensor] = []
        budget = _INLINE_BUDGET
        for proto, place in find_tensors(parsed.proto):
            tensor = reader.read(proto)
            if not isinstance(tensor, FileTensor):
                continue
            is_small = tensor.nbytes <= min(SMALL_BYTES, budget)
            budget -= tensor.nbytes if is_small else 0
            if is_small or is_shape_operand(tensor) or not _can_map(tensor, place):
                inline(tensor)
            else:
                mapped.append(tensor)
        return Weightless(parsed.proto, _point_into_files(mapped))


def _can_map(tensor: FileTensor, place: Place) -> bool:
    file = tensor.payload.span.file
    if place is Place.PASSED_ON or not tensor.is_raw or not is_utf8(file.path):
        return False
    # onnxruntime puts subgraphs through onnx's checker, which refuses these files.
    return place is Place.MAIN_GRAPH or not (file.is_hard_linked or ".." in file.path)


def _point_into_files(tensors: list[FileTensor]) -> str | None:
    """onnxruntime wants locations inside one folder and without links, so take the one above them all."""
    paths = list(dict.fromkeys(Path(tensor.payload.span.file.path) for tensor in tensors))
    paths = [path for path in paths if path.anchor == paths[0].anchor]
    if not paths:
        return None
    folder = os.path.commonpath([path.parent for path in paths])
    locations = {str(path): path.relative_to(folder).as_posix() for path in paths}
    for tensor in tensors:
        file, offset, length = tensor.payload.span
        if file.path in locations:
            set_location(tensor.header, locations[file.path], offset, length)
        else:  # On another drive.
            inline(tensor)
    return folder
