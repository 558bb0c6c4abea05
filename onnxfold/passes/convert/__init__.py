"""Conversion between opsets."""

from onnxfold.passes.convert import expansions, meanings, operands, opset, resize

__all__ = ["expansions", "meanings", "operands", "opset", "resize"]
