"""Changes to a model's interface that the user asks for."""

from onnxfold.passes.edit import fold_inputs, interface, last_token

__all__ = ["fold_inputs", "interface", "last_token"]
