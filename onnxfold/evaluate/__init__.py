"""Constant evaluation with onnxruntime's semantics: numpy where it is exact, onnxruntime for the rest."""

from onnxfold.evaluate.kernels import Kernel, numpy_kernel
from onnxfold.evaluate.runtime import Runtime

__all__ = ["Kernel", "Runtime", "numpy_kernel"]
