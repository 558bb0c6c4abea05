"""Arithmetic, logic, casts, pads and lookups."""

from onnxfold.passes.algebra import (
    broadcasts,
    casts,
    clips,
    crops,
    identities,
    logic,
    lookups,
    masks,
    pads,
    preprocessing,
    quantization,
    quotients,
    reductions,
    squares,
)

__all__ = [
    "broadcasts", "casts", "clips", "crops", "identities", "logic", "lookups", "masks", "pads",
    "preprocessing", "quantization", "quotients", "reductions", "squares",
]  # fmt: skip
