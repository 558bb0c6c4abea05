"""The passes whose rules are spread over this package, or loaded late."""

from __future__ import annotations

from onnxfold.rewrite import Phase, define_pass

INDEXING = define_pass(
    "simplify-indexing",
    Phase.SIMPLIFY,
    "Replace index tensors and masks that Range or NonZero built with Slice, Concat, Where and constants.",
)
SQUEEZES = define_pass(
    "resolve-squeezes", Phase.SIMPLIFY, "Remove the If that asks whether an axis from a -1 has size 1."
)
