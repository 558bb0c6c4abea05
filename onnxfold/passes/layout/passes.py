"""The layout passes. Their rules are spread over the modules of this package."""

from __future__ import annotations

from onnxfold.rewrite import Phase, define_pass

MERGE = define_pass(
    "merge-layout", Phase.SIMPLIFY, "Merge and cancel chains of Transpose, Reshape, Slice, Split and Concat."
)
SEQUENCES = define_pass(
    "resolve-sequences", Phase.SIMPLIFY, "Replace sequences of known length with their tensors."
)
PRUNE = define_pass(
    "prune-control-flow", Phase.SIMPLIFY, "Drop what If, Loop and Scan return or carry for nothing."
)
ATTENTION = define_pass(
    "shorten-attention", Phase.COMPACT, "Write repeated heads and rotary embeddings with fewer nodes."
)
SPLITS = define_pass(
    "share-splits", Phase.COMPACT, "Cut a tensor with one Split, and do once what is done to every piece."
)
MOVE = define_pass(
    "move-layout", Phase.COMPACT, "Move Transposes and Reshapes across other operators until they cancel."
)
STREAM = define_pass(
    "flatten-batch", Phase.COMPACT, "Keep the tensors between linear layers at rank 2, where Gemm can work."
)
HOIST = define_pass(
    "hoist-from-bodies", Phase.COMPACT, "Move out of a body what every trip, or both branches, would compute."
)
