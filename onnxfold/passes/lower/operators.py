"""Lower the operators that have a spelling in simpler ones."""

from __future__ import annotations

from onnxfold.ir import Node
from onnxfold.ops.traits import SCATTERS
from onnxfold.passes.lower.common import is_lacking
from onnxfold.passes.primitives import spell_out
from onnxfold.rewrite import Builder, Outcome, Pass, Phase, define_pass


def _lowering(name: str, summary: str, *operators: str) -> Pass:
    return define_pass(name, Phase.LOWER, summary, default=False, removes=operators)


EINSUM = _lowering("lower-einsum", "Write any Einsum with MatMul, Transpose and ReduceSum.", "Einsum")
SCATTER = _lowering("lower-scatter", "Replace scatters with Gather.", *sorted(SCATTERS), "TensorScatter")
MOD = _lowering("lower-mod", "Write Mod with Div, Mul and Sub.", "Mod")
POW = _lowering("lower-pow", "Write Pow with Mul and Sqrt, or with Exp and Log.", "Pow")
ERF = _lowering("lower-erf", "Replace Erf with an approximation that is within float32's rounding.", "Erf")
EXTREMES = _lowering(
    "lower-reduce-max", "Write ReduceMax and ReduceMin with Max, Min or TopK.", "ReduceMax", "ReduceMin"
)
RANGE = _lowering("lower-range", "Write Range with a table, CumSum or NonZero.", "Range")


def _spelt(node: Node, build: Builder) -> Outcome:
    return spell_out(node, build) if is_lacking(node, build) else None


@EINSUM.rule(*EINSUM.removes)
def einsum_to_matmuls(node: Node, build: Builder) -> Outcome:
    """Diagonals and lone sums come first, and then one product for each pair, the smallest result first."""
    return _spelt(node, build)


@SCATTER.rule(*SCATTER.removes)
def scatter_to_gather(node: Node, build: Builder) -> Outcome:
    """A scatter becomes a Gather from the data joined with the updates, or else the other scatter."""
    return _spelt(node, build)


@MOD.rule(*MOD.removes)
def mod_to_division(node: Node, build: Builder) -> Outcome:
    """The remainder is what a division leaves; for floats, one in several rounds that rounds nothing."""
    return _spelt(node, build)


@POW.rule(*POW.removes)
def pow_to_products(node: Node, build: Builder) -> Outcome:
    """A whole or half exponent becomes products and a root, and any other Exp and Log."""
    return _spelt(node, build)


@ERF.rule(*ERF.removes)
def erf_to_polynomial(node: Node, build: Builder) -> Outcome:
    """Erf becomes the Tanh of a polynomial, or without Tanh a ratio of two."""
    return _spelt(node, build)


@EXTREMES.rule(*EXTREMES.removes)
def reduce_by_comparing(node: Node, build: Builder) -> Outcome:
    """One of the two becomes the other; without both, halves are compared until one element is left."""
    return _spelt(node, build)


@RANGE.rule(*RANGE.removes)
def range_to_positions(node: Node, build: Builder) -> Outcome:
    """Positions are cut from a table or counted, and then scaled and shifted."""
    return _spelt(node, build)
