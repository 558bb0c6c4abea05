"""An ONNX optimizer that checks its own result. `__all__` and `onnxfold.compat` are the public interface."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxfold.errors import (
    GateError,
    InternalError,
    MismatchError,
    ModelError,
    OnnxfoldError,
    OptionError,
    OutputError,
    UnverifiedError,
)
from onnxfold.version import __version__

if TYPE_CHECKING:
    from onnxfold.api import Result, merge, optimize, rule, verify
    from onnxfold.ir import Node, Value
    from onnxfold.recording import record
    from onnxfold.rewrite import Builder

__all__ = [
    "Builder", "GateError", "InternalError", "MismatchError", "ModelError", "Node", "OnnxfoldError",
    "OptionError", "OutputError", "Result", "UnverifiedError", "Value", "__version__", "merge", "optimize",
    "record", "rule", "verify",
]  # fmt: skip

# Imported on first use, since every command and every worker starts by importing this package.
_HOMES = {"Builder": "rewrite", "Node": "ir", "Value": "ir", "record": "recording"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'onnxfold' has no attribute {name!r}")
    return getattr(import_module(f"onnxfold.{_HOMES.get(name, 'api')}"), name)
