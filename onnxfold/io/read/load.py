"""Load a model into the IR, leaving its weights on disk."""

from __future__ import annotations

import os
from pathlib import Path

from onnx import ModelProto, TensorProto

from onnxfold.collector import collector_paused
from onnxfold.io.read.limits import check_functions, check_nesting
from onnxfold.io.read.parsing import adopt_proto, errors_naming, parse_bytes, parse_file
from onnxfold.io.read.tensor_reader import TensorReader
from onnxfold.io.read.tensor_search import find_tensors
from onnxfold.io.read.weight_files import WeightFiles
from onnxfold.io.stamps import confirm_unchanged, take_stamps
from onnxfold.ir import Model
from onnxfold.ir.from_proto import model_from_proto

ModelSource = str | os.PathLike[str] | bytes | ModelProto


def load_model(source: ModelSource, *, allow_outside_weights: bool = False) -> Model:
    """Return the IR of a file, of its bytes or of a proto, which is never changed.

    The files must stay as they are for as long as the model's tensors are read.
    """
    path = None if isinstance(source, bytes | ModelProto) else Path(source)
    stamps = take_stamps([path] if path else [])
    with errors_naming(path or "the model in memory"), collector_paused():
        if isinstance(source, ModelProto):
            parsed = adopt_proto(source)
        else:
            parsed = parse_bytes(source) if isinstance(source, bytes) else parse_file(Path(source))
        check_functions(parsed.proto)
        weights = WeightFiles(path, allow_outside_weights)
        reader = TensorReader(parsed.markers, weights)
        reader.load_passed_on(parsed.proto)
        model = model_from_proto(parsed.proto, reader.read)
        check_nesting(model.graph)
    model.path, model.weight_files = path, list(weights.paths)
    model.stamps = weights.paths | stamps
    confirm_unchanged(stamps)  # Else the weights may be those of the model that replaced this one.
    return model


def model_files(path: str | os.PathLike[str], *, allow_outside_weights: bool = False) -> list[Path]:
    """Return the model's path, then those of its weight files. No weights are read."""
    path = Path(path)
    weights = WeightFiles(path, allow_outside_weights)
    with errors_naming(path):
        for tensor, _ in find_tensors(parse_file(path).proto):
            if tensor.data_location == TensorProto.EXTERNAL:
                weights.range_of(tensor, None)
    return [path, *weights.paths]
