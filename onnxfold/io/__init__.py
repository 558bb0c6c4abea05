"""Reading and writing model files. Weights stay on disk and stream to the output."""

from onnxfold.io.read.load import ModelSource, load_model, model_files
from onnxfold.io.scratch import scratch_folder
from onnxfold.io.write.export import WeightsMode, export_proto
from onnxfold.io.write.staging import StagedOutput
from onnxfold.io.write.weightless import Weightless, weightless_proto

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
