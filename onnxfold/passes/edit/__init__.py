"""Changes to a model's interface that the user asks for."""

from onnxfold.passes.edit import interface

__all__ = ["interface"]
