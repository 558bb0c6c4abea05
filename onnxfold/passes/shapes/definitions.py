"""The passes whose rules are spread over this package."""

from __future__ import annotations

from onnxfold.rewrite import Phase, define_pass

INDEXING = define_pass(
    "simplify-indexing",
    Phase.SIMPLIFY,
    "Replace index tensors and masks that Range or NonZero built with Slice, Concat, Where and constants.",
)
