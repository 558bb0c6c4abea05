"""The passes whose rules are spread over this package."""

from __future__ import annotations

from onnxfold.rewrite import Phase, define_pass

SEQUENCES = define_pass(
    "resolve-sequences", Phase.SIMPLIFY, "Replace sequences of known length with their tensors."
)
PRUNE = define_pass(
    "prune-control-flow", Phase.SIMPLIFY, "Drop what If, Loop and Scan return or carry for nothing."
)
HOIST = define_pass(
    "hoist-from-bodies", Phase.COMPACT, "Move out of a body what every trip, or both branches, would compute."
)
