"""The calls of onnxsim and onnxslim. What would silently give another result raises OptionError."""

from onnxfold.compat.like_onnxsim import simplify
from onnxfold.compat.like_onnxslim import slim

__all__ = ["simplify", "slim"]
