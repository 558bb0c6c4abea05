"""Everything that computes shapes, index ranges and masks from dims."""

from onnxfold.passes.shapes import (
    broadcasts,
    fold,
    indexing,
    operands,
    runtime_targets,
    shorten,
)
