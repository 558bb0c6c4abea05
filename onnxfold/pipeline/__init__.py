"""Load, rewrite, export, verify. Importing this loads neither numpy nor onnx."""

from onnxfold.pipeline.run import CompletedRun, merge_models, optimize_model, verify_models
from onnxfold.settings.options import Options

__all__ = ["CompletedRun", "Options", "merge_models", "optimize_model", "verify_models"]
