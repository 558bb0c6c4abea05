"""What a device supports, and how its runtime behaves."""

from onnxfold.target.files import builtin_targets, chosen_target, load_target
from onnxfold.target.target import DEFAULT_TARGET, Target, Violation

__all__ = ["DEFAULT_TARGET", "Target", "Violation", "builtin_targets", "chosen_target", "load_target"]
