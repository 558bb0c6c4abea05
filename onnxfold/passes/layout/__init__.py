"""Rules about how data is arranged, cut and joined, and about the bodies of If, Loop and Scan."""

from onnxfold.passes.layout import (
    attention,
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
    "attention", "branches", "chains", "concats", "loops", "parallel_work", "reductions", "reshapes",
    "sequences", "slices", "splits", "stream", "transposes",
]  # fmt: skip
