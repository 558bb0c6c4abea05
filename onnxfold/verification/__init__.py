"""Compare two models numerically, in a worker process. It compares, and never rewrites.

Importing this package loads neither numpy, onnx nor onnxruntime, so the worker can start first.
"""

from typing import TYPE_CHECKING, Any

from onnxfold.settings.options import CheckOptions
from onnxfold.verification.acceptance import EQUAL, FLOAT16, Acceptance
from onnxfold.verification.options import InterfaceEdits
from onnxfold.verification.verdict import OutputDifference, RuntimeVerdict, Status, Verdict

if TYPE_CHECKING:
    from onnxfold.verification.check import Check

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


def __getattr__(name: str) -> Any:
    """`Check` brings in all that a worker needs, which a run without the check is spared."""
    if name != "Check":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from onnxfold.verification.check import Check

    return Check
