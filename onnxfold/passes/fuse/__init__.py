"""Fusion into standard operators."""

from onnxfold.passes.fuse import (
    activations,
    attention,
    blocks,
    group_norm,
    hint,
    normalization,
    rectifiers,
    reductions,
    softmax,
)

__all__ = [
    "activations", "attention", "blocks", "group_norm", "hint", "normalization", "rectifiers", "reductions",
    "softmax",
]  # fmt: skip
