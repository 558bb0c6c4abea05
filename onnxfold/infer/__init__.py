"""Types, symbolic shapes and symbolic values."""

from onnxfold.infer.inference import Inference

__all__ = ["Inference"]
