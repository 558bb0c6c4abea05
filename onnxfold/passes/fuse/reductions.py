"""Fuse a reduction with the elementwise nodes around it."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import given_axes
from onnxfold.passes.common.sums import is_short_sum
from onnxfold.passes.fuse.formula import scalar_beside
from onnxfold.passes.fuse.savings import FUSED_TYPES
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "fuse-reductions", Phase.FUSE, "Fuse ReduceL1, ReduceL2, Softmax, LogSoftmax and the like."
)

REDUCED_TYPES = (*FUSED_TYPES, dtypes.DOUBLE)


def squared(value: Value) -> Value | None:
    """Return x, for a value that is `x * x` or `x ** 2` and is read once."""
    node = value.sole_producer("Mul", "Pow")
    if node is None:
        return None
    x, other = node.inputs
    return x if (other is x if node.op == "Mul" else scalar_beside(other, x) == 2) else None


def _reduce_like(build: Builder, op: str, x: Value, reduction: Node) -> Value | None:
    axes = given_axes(reduction)
    if axes is None or x.dtype not in REDUCED_TYPES or (x.rank is None and build.opset < 11):
        return None
    if reduction.op == "ReduceSum" and not is_short_sum(x, axes, build):
        return None
    return build.reduce(op, x, axes, bool(reduction.attr("keepdims")))


@PASS.rule("ReduceSum")
def fuse_summed_terms(total: Node, build: Builder) -> Outcome:
    """A short sum of squares becomes ReduceSumSquare, and one of magnitudes ReduceL1."""
    terms = total.inputs[0]
    if magnitude := terms.sole_producer("Abs"):
        return _reduce_like(build, "ReduceL1", magnitude.inputs[0], total)
    x = squared(terms)
    return x and _reduce_like(build, "ReduceSumSquare", x, total)


@PASS.rule("Sqrt", "Log")
def fuse_function_of_sum(node: Node, build: Builder) -> Outcome:
    """The root of a sum of squares becomes ReduceL2, and the logarithm of a short sum ReduceLogSum."""
    inner, fused = ("ReduceSumSquare", "ReduceL2") if node.op == "Sqrt" else ("ReduceSum", "ReduceLogSum")
    total = node.inputs[0].sole_producer(inner)
    if total is None:
        return None
    return _reduce_like(build, fused, total.inputs[0], total)
