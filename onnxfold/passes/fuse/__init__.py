"""Fusion into standard operators."""

from onnxfold.passes.fuse import (
    activations,
    attention,
    normalization,
    rectifiers,
    reductions,
    rotary,
    softmax,
)

__all__ = ["activations", "attention", "normalization", "rectifiers", "reductions", "rotary", "softmax"]
