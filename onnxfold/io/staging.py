"""Write a model beside its output, and move it into place."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import onnx
from onnx import ModelProto

from onnxfold.errors import OutputError
from onnxfold.io.load import export_proto
from onnxfold.ir import Model

WeightsMode = Literal["auto", "inline", "external"]


class Weightless(NamedTuple):
    proto: ModelProto
    session_config: dict[str, str]


def weightless_proto(path: str | os.PathLike[str], *, allow_outside_weights: bool = False) -> Weightless:
    """Return a model whose large payloads are left in their files, for onnxruntime."""
    config = {"session.model_external_initializers_file_folder_path": str(Path(path).absolute().parent)}
    return Weightless(onnx.load(path, load_external_data=False), config)


class StagedOutput:
    """On entry, writes the model in a folder beside the output. `commit` moves it into place."""

    def __init__(self, model: Model, output: Path, weights: WeightsMode = "auto") -> None:
        self._model, self.output = model, output
        self.external = weights == "external" or (weights == "auto" and bool(model.weight_files))

    def __enter__(self) -> StagedOutput:
        self.output.parent.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix=".onnxfold-", dir=self.output.parent)) / self.output.name
        proto = export_proto(self._model)
        onnx.save(proto, self.path, save_as_external_data=self.external, location=f"{self.path.name}.data")
        self.nbytes = sum(file.stat().st_size for file in self.path.parent.iterdir())
        return self

    def commit(self) -> None:
        try:
            for file in sorted(self.path.parent.iterdir(), reverse=True):
                file.replace(self.output.parent / file.name)
        except OSError as error:
            raise OutputError(f"{self.output}: {error.strerror}") from error

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path.parent)
