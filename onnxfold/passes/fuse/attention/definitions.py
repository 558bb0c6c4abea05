"""The pass whose rules are spread over this package."""

from __future__ import annotations

from onnxfold.passes.fuse.sizes import AttentionOptions
from onnxfold.rewrite import Phase, define_pass

PASS = define_pass(
    "fuse-attention",
    Phase.FUSE,
    "Fuse Attention and RotaryEmbedding, from opset 23.",
    options=AttentionOptions,
)
