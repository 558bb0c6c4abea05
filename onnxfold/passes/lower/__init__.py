"""Lowerings: rewrites of operators that a device lacks into ones that it has."""

# The last one takes whatever the others leave.
# isort: off
from onnxfold.passes.lower import rnn, qdq, batchnorm, matmul, functions
from onnxfold.passes.lower.selection import lowerings_for

__all__ = ["batchnorm", "functions", "lowerings_for", "matmul", "qdq", "rnn"]
