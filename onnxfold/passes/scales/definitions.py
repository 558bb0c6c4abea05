"""The passes whose rules are spread over this package."""

from __future__ import annotations

from onnxfold.rewrite import Phase, define_pass

SCALES = define_pass(
    "fold-scales", Phase.COMPACT, "Fold constant scales and shifts into weights, or into each other."
)
