"""Everything that computes shapes, index ranges and masks from dims."""

# isort: off
from onnxfold.passes.shapes import fold, operands, broadcasts, shorten

__all__ = ["broadcasts", "fold", "operands", "shorten"]
