"""Arithmetic, logic and the folding of constants into layers."""

# isort: off
from onnxfold.passes.algebra import identities, clips, reductions, casts, logic, pads, crops, quantization
from onnxfold.passes.algebra import preprocessing, lookups, scales, norms, layer_chains, branches, gemm
from onnxfold.passes.algebra import siblings, masks, quotients, squares, broadcasts

__all__ = [
    "branches", "broadcasts", "casts", "clips", "crops", "gemm", "identities", "layer_chains", "logic",
    "lookups", "masks", "norms", "pads", "preprocessing", "quantization", "quotients", "reductions", "scales",
    "siblings", "squares",
]  # fmt: skip
