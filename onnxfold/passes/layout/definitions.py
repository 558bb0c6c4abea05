"""The passes whose rules are spread over this package, or loaded late."""

from __future__ import annotations

from onnxfold.rewrite import Phase, define_pass

MERGE = define_pass(
    "merge-layout", Phase.SIMPLIFY, "Merge and cancel chains of Transpose, Reshape, Slice, Split and Concat."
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
EINSUMS = define_pass(
    "simplify-einsum", Phase.SIMPLIFY, "Write an Einsum as a MatMul, Mul, Transpose or ReduceSum."
)
