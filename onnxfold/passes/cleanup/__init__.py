"""Folding, merging, inlining and the removal of what does nothing."""

from onnxfold.passes.cleanup import fold_batchnorm, fold_constants, inline, merge, no_ops

__all__ = ["fold_batchnorm", "fold_constants", "inline", "merge", "no_ops"]
