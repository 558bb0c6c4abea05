"""Computing and storing in fewer bits."""

from onnxfold.passes.precision import float16

__all__ = ["float16"]
