"""Everything that computes shapes, index ranges and masks from dims."""

# isort: off
from onnxfold.passes.shapes import fold, operands, broadcasts, indexing, shorten, runtime_targets

__all__ = ["broadcasts", "fold", "indexing", "operands", "runtime_targets", "shorten"]
