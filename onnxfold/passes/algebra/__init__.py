"""Arithmetic, logic, casts, pads and lookups."""

from onnxfold.passes.algebra import (
    broadcasts,
    casts,
    clips,
    identities,
    logic,
    lookups,
    pads,
    powers,
    reductions,
)
