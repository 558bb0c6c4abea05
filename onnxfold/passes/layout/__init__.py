"""How data is arranged, cut and joined."""

from onnxfold.passes.layout import (
    attention,
    chains,
    concats,
    parallel_work,
    ranks,
    reductions,
    reshapes,
    slices,
    splits,
    stream,
    transposes,
)
