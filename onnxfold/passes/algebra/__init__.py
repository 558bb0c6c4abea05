"""Arithmetic, logic and the folding of constants into layers."""

# isort: off
from onnxfold.passes.algebra import identities, clips, reductions, casts, logic, pads, quantization
from onnxfold.passes.algebra import preprocessing, lookups, scales, dense, layer_chains, branches, siblings
from onnxfold.passes.algebra import masks, quotients

__all__ = [
    "branches", "casts", "clips", "dense", "identities", "layer_chains", "logic", "lookups", "masks", "pads",
    "preprocessing", "quantization", "quotients", "reductions", "scales", "siblings",
]  # fmt: skip
