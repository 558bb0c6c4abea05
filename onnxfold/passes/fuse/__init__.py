"""Fusion into standard operators."""

from onnxfold.passes.fuse import activations, attention, blocks, normalization, reductions
