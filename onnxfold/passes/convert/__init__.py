"""Conversion between opsets."""

from onnxfold.passes.convert import expansions, meanings, operands, opset, resize
