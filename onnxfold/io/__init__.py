"""Reading and writing model files. Weights stay on disk and stream to the output."""

from onnxfold.io.load import ModelSource, export_proto, load_model, model_files
from onnxfold.io.staging import StagedOutput, Weightless, WeightsMode, weightless_proto

__all__ = [
    "ModelSource",
    "StagedOutput",
    "Weightless",
    "WeightsMode",
    "export_proto",
    "load_model",
    "model_files",
    "weightless_proto",
]
