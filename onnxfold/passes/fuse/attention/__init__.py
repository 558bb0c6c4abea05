"""Fusion into Attention and RotaryEmbedding."""

from onnxfold.passes.fuse.attention import dot_product, rotary
