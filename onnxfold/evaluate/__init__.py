"""Constant evaluation with onnxruntime's semantics."""
