"""Constant evaluation with onnxruntime's semantics: numpy where it is exact, onnxruntime for the rest."""

from onnxfold.evaluate.kernels import Kernel, numpy_kernel
from onnxfold.evaluate.nodes import NodeEvaluator

__all__ = ["Kernel", "NodeEvaluator", "numpy_kernel"]
