"""Rules about how data is arranged, cut and joined, and about the bodies of If, Loop and Scan."""

from onnxfold.passes.layout import (
    attention,
    branch_ends,
    branches,
    chains,
    concats,
    loops,
    parallel_work,
    reductions,
    reshapes,
    sequences,
    slices,
    splits,
    stream,
    transposes,
)

__all__ = [
    "attention", "branch_ends",
    "branches", "chains", "concats", "loops", "parallel_work", "reductions", "reshapes",
    "sequences", "slices", "splits", "stream", "transposes",
]  # fmt: skip
