"""Load, rewrite, export, verify. Importing this loads neither numpy nor onnx."""

from onnxfold.pipeline.job import Job, optimize_model, verify_models
from onnxfold.pipeline.options import Options
from onnxfold.pipeline.report import ModelReport, document, new_report

__all__ = ["Job", "ModelReport", "Options", "document", "new_report", "optimize_model", "verify_models"]
