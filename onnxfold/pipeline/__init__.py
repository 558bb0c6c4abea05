"""Load, rewrite, export, verify. Importing this loads neither numpy nor onnx."""

from onnxfold.pipeline.job import Job, optimize_model, verify_models
from onnxfold.pipeline.report import ModelReport, document, new_report
from onnxfold.settings.options import Options

__all__ = ["Job", "ModelReport", "Options", "document", "new_report", "optimize_model", "verify_models"]
