"""The calls of onnxsim and onnxslim. A keyword that cannot be honoured raises OptionError."""

from onnxfold.compat.like_onnxsim import simplify
from onnxfold.compat.like_onnxslim import slim

__all__ = ["simplify", "slim"]
