"""Lower Loop and Scan."""

from __future__ import annotations

from onnxfold.ir import Node
from onnxfold.passes.lower.common import is_lacking
from onnxfold.passes.primitives.unrolling import LoopOptions, unrolled
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "unroll-loops",
    Phase.LOWER,
    "Write out each trip of a Loop or Scan whose number of trips is known.",
    default=False,
    options=LoopOptions,
    removes=("Loop", "Scan"),
)


@PASS.rule("Loop", "Scan", keeps_bits=True)
def unroll_counted_loop(node: Node, build: Builder) -> Outcome:
    """The body is copied for each trip, and what the trips collect is joined with Concat."""
    return unrolled(node, build) if is_lacking(node, build) else None
