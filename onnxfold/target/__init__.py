"""What a device supports."""

from onnxfold.target.files import builtin_targets, load_target
from onnxfold.target.target import Target, Violation

__all__ = ["Target", "Violation", "builtin_targets", "load_target"]
