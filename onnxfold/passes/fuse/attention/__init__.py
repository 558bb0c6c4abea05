"""Fusion into Attention and RotaryEmbedding."""

from onnxfold.passes.fuse.attention import source_nodes
