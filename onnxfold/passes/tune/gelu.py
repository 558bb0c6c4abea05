"""Gelu before opset 20, in the one spelling that runtimes know and run as a single kernel."""

from __future__ import annotations

import math

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.common.matching import with_constant
from onnxfold.passes.fuse.formula import GATE, SAME, Reader
from onnxfold.passes.fuse.gelu import CUBIC, GELU, SLOPE, gelu_input
from onnxfold.passes.fuse.savings import times
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "respell-gelu",
    Phase.FUSE,  # Before the formula is shortened.
    "Spell Gelu as PyTorch exports it, which runtimes fuse as they load.",
    default=False,
)


@PASS.rule("Erf", "Tanh")
def respell_gelu(gate: Node, build: Builder) -> Outcome:
    """Another spelling of Gelu, such as that of JAX or Keras, gets `x / sqrt 2` or `Pow(x, 3)`."""
    x = None if build.has("Gelu") or gate.output.dtype != dtypes.FLOAT else gelu_input(gate)
    if x is None or build.opset < 7 or _is_usual(gate, x):  # Mul must broadcast.
        return None
    chain = Reader(x, {gate.output: GATE}).find(gate.output, lambda formula: formula.ratio(GELU, SAME))
    if not chain:
        return None

    def by(op: str, value: Value, number: float) -> Value:
        return build.op(op, value, build.const(number, dtypes.FLOAT))

    build.freeze()
    if gate.op == "Erf":
        argument = by("Div", x, math.sqrt(2))
    else:
        argument = by("Mul", build.op("Add", x, by("Mul", by("Pow", x, 3), CUBIC)), SLOPE)
    gelu = build.op("Mul", by("Mul", x, 0.5), by("Add", build.op(gate.op, argument), 1))
    build.freeze(False)
    end, factor = chain[-1]
    return {end: times(build, gelu, factor)}


def _is_usual(gate: Node, x: Value) -> bool:
    if gate.op == "Erf":
        return any(node.op == "Div" and node.output is gate.inputs[0] for node in x.users)
    return any(node.op == "Pow" and (pair := with_constant(node)) and pair[1].scalar == 3 for node in x.users)
