"""The passes whose rules are spread over this package."""

from __future__ import annotations

from onnxfold.rewrite import Phase, define_pass

LAYERS = define_pass(
    "merge-layers", Phase.COMPACT, "Merge linear layers in a row or in parallel, and MatMul with its Add."
)
SIBLINGS = define_pass(
    "merge-siblings", Phase.COMPACT, "Compute layers that read one input as one layer and a Split."
)
