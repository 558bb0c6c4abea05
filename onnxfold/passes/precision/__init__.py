"""Computing and storing in fewer bits."""

from onnxfold.passes.precision.float16 import convert

__all__ = ["convert"]
