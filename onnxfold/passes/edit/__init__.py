"""Changes to a model's interface that the user asks for."""

from onnxfold.passes.edit.interface import Edits

__all__ = ["Edits"]
