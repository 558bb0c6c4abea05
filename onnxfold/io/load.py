"""Load a model into the IR."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto

from onnxfold.errors import ModelError
from onnxfold.ir import Model
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.to_proto import model_to_proto

ModelSource = str | os.PathLike[str] | bytes | ModelProto


def load_model(source: ModelSource, *, allow_outside_weights: bool = False) -> Model:
    """Return the IR of a file, of its bytes or of a proto, which is never changed."""
    if isinstance(source, ModelProto):
        return model_from_proto(source)
    try:
        if isinstance(source, bytes):
            return model_from_proto(ModelProto.FromString(source))
        model = model_from_proto(onnx.load(source))
    except (OSError, DecodeError, ModelError) as error:
        raise ModelError(f"{'the model' if isinstance(source, bytes) else source}: {error}") from error
    model.path, *model.weight_files = model_files(source)
    return model


def model_files(path: str | os.PathLike[str], *, allow_outside_weights: bool = False) -> list[Path]:
    """Return the model, then its weight files."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    names = dict.fromkeys(e.value for t in tensors for e in t.external_data if e.key == "location")
    return [Path(path), *(Path(path).parent / name for name in names)]


def export_proto(model: Model) -> ModelProto:
    """Return the whole model, in memory."""
    return model_to_proto(model)
