"""Types, symbolic shapes and symbolic values."""

from onnxfold.infer.elements import elements, known_elements
from onnxfold.infer.inference import Inference

__all__ = ["Inference", "elements", "known_elements"]
