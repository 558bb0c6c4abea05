"""Fusion into standard operators."""

from onnxfold.passes.fuse import activations, normalization, rectifiers, reductions, softmax

__all__ = ["activations", "normalization", "rectifiers", "reductions", "softmax"]
