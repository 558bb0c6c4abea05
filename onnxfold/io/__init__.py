"""Reading and writing model files. Weights stay on disk and stream to the output."""

from onnxfold.io.export import WeightsMode, export_proto
from onnxfold.io.load import ModelSource, load_model, model_files
from onnxfold.io.scratch import scratch_folder
from onnxfold.io.staging import StagedOutput
from onnxfold.io.weightless import Weightless, weightless_proto

__all__ = [
    "ModelSource",
    "StagedOutput",
    "Weightless",
    "WeightsMode",
    "export_proto",
    "load_model",
    "model_files",
    "scratch_folder",
    "weightless_proto",
]
