"""Compare two models numerically, in a worker process. It compares, and never rewrites.

Importing this package loads neither numpy, onnx nor onnxruntime, so the worker can start first.
"""

from onnxfold.settings.options import CheckOptions
from onnxfold.verification.acceptance import EQUAL, FLOAT16, Acceptance
from onnxfold.verification.check import Check
from onnxfold.verification.options import InterfaceEdits
from onnxfold.verification.verdict import OutputDifference, RuntimeVerdict, Status, Verdict

__all__ = [
    "EQUAL",
    "FLOAT16",
    "Acceptance",
    "Check",
    "CheckOptions",
    "InterfaceEdits",
    "OutputDifference",
    "RuntimeVerdict",
    "Status",
    "Verdict",
]
