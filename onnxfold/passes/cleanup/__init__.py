"""Folding, merging, inlining and the removal of what does nothing."""

# isort: off
from onnxfold.passes.cleanup import inline, no_ops, merge, fold_constants, fold_batchnorm

__all__ = ["fold_batchnorm", "fold_constants", "inline", "merge", "no_ops"]
