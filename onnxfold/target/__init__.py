"""What a device supports."""

from onnxfold.target.target import Target

__all__ = ["Target"]
