"""Conversion to float16."""

from onnxfold.passes.precision.float16 import convert

__all__ = ["convert"]
