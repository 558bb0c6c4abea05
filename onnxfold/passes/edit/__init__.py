"""Changes to a model that the user asks for: its interface and its precision."""

from onnxfold.passes.edit.half import HalfOptions
from onnxfold.passes.edit.half_probe import expose_loop_ranges
from onnxfold.passes.edit.interface import Edits

__all__ = ["Edits", "HalfOptions", "expose_loop_ranges"]
