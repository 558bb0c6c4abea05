"""Conversion between opsets."""

from onnxfold.passes.convert import opset

__all__ = ["opset"]
