"""Lowerings: rewrites of operators that a device lacks into ones that it has."""

from onnxfold.passes.lower import batchnorm, functions, matmul, qdq, rnn
from onnxfold.passes.lower.selection import lowerings_for

__all__ = ["batchnorm", "functions", "lowerings_for", "matmul", "qdq", "rnn"]
