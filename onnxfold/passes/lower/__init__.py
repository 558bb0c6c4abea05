"""Lowerings: rewrites of operators that a device lacks into ones that it has."""

from onnxfold.passes.lower import batchnorm, functions, int64, loops, matmul, operators, qdq, ranks, rnn
from onnxfold.passes.lower.selection import lowerings_for

__all__ = [
    "batchnorm",
    "functions",
    "int64",
    "loops",
    "lowerings_for",
    "matmul",
    "operators",
    "qdq",
    "ranks",
    "rnn",
]
