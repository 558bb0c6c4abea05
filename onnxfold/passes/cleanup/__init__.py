"""Folding, merging, inlining and the removal of what does nothing."""

from onnxfold.passes.cleanup import cse, fold_batchnorm, fold_constants, inline, no_ops
