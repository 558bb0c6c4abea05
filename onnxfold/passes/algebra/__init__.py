"""Arithmetic, logic and the folding of constants into layers."""

from onnxfold.passes.algebra import (
    branches,
    broadcasts,
    casts,
    clips,
    crops,
    gemm,
    identities,
    layer_chains,
    logic,
    lookups,
    masks,
    norms,
    pads,
    preprocessing,
    quantization,
    quotients,
    reductions,
    scales,
    siblings,
    squares,
)

__all__ = [
    "branches", "broadcasts", "casts", "clips", "crops", "gemm", "identities", "layer_chains", "logic",
    "lookups", "masks", "norms", "pads", "preprocessing", "quantization", "quotients", "reductions", "scales",
    "siblings", "squares",
]  # fmt: skip
