"""Fuse a reduction with the elementwise nodes around it: norms of vectors, Softmax and its relatives."""

from __future__ import annotations

import math

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import given_axes, reduced_axes
from onnxfold.ops.traits import RESHAPES
from onnxfold.passes.common.matching import base_of_square, operand_orders
from onnxfold.passes.common.ranges import as_clamp
from onnxfold.passes.common.sums import is_short_sum
from onnxfold.passes.fuse.formula import one_plus, scalar_beside, softplus_input
from onnxfold.passes.fuse.moments import has_kept_shape
from onnxfold.passes.fuse.savings import FUSED_TYPES, if_smaller
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass
from onnxfold.tuples import NamedTuple

PASS = define_pass(
    "fuse-reductions", Phase.FUSE, "Fuse ReduceL1, ReduceL2, Softmax, LogSoftmax and the like."
)

REDUCED_TYPES = (*FUSED_TYPES, dtypes.DOUBLE)
UNGUARDED = define_pass(
    "fuse-unguarded",
    Phase.FUSE,
    "Also fuse formulas that differ from their operator on extreme inputs, such as Log(Softmax(x)).",
    default=False,
)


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
    x = base_of_square(terms.sole_producer("Mul", "Pow"))
    return x and _reduce_like(build, "ReduceSumSquare", x, total)


@PASS.rule("Sqrt", "Log")
def fuse_function_of_sum(node: Node, build: Builder) -> Outcome:
    """The root of a sum of squares becomes ReduceL2, and the logarithm of a short sum ReduceLogSum."""
    inner, fused = ("ReduceSumSquare", "ReduceL2") if node.op == "Sqrt" else ("ReduceSum", "ReduceLogSum")
    total = node.inputs[0].sole_producer(inner)
    if total is None:
        return None
    return _reduce_like(build, fused, total.inputs[0], total)


class Reduced(NamedTuple):
    x: Value
    axes: list[int]


def _reduction(value: Value, op: str) -> Reduced | None:
    """Look through reshapes, and through Max with -inf, for a reduction that lines up with its input."""
    source = value
    for _ in range(4):
        if node := source.made_by(*RESHAPES):
            source = node.inputs[0]
        elif (node := source.made_by("Max")) and (clamp := as_clamp(node)) and clamp.low == -math.inf:
            source = clamp.x
    node = source.made_by(op)
    axes = None if node is None else reduced_axes(node)
    if node is None or axes is None or not has_kept_shape(value, node.inputs[0], axes):
        return None
    return Reduced(node.inputs[0], axes)


def _unshifted(shifted: Value, axes: list[int]) -> Value | None:
    """Return x, for a value that is x less its maximum along these axes."""
    sub = shifted.made_by("Sub")
    return sub.inputs[0] if sub and _reduction(sub.inputs[1], "ReduceMax") == (sub.inputs[0], axes) else None


def _softmax(build: Builder, op: str, x: Value, axes: list[int]) -> Value | None:
    """Before opset 13 the operator spans all axes from the given one; since then, only that one."""
    if x.dtype not in REDUCED_TYPES or x.rank is None:
        return None
    if op == "LogSoftmax" and x.dtype == dtypes.DOUBLE and build.target.has_quirk("log-softmax-double"):
        return None
    if axes == ([axes[0]] if build.opset >= 13 else list(range(axes[0], x.rank))):
        return build.op(op, x, axis=axes[0])
    if len(axes) > 1:
        return None
    swap = list(range(x.rank))
    swap[axes[0]], swap[-1] = swap[-1], swap[axes[0]]
    return build.transpose(build.op(op, build.transpose(x, swap), axis=x.rank - 1), swap)


def _normalized_exponential(node: Node) -> Reduced | None:
    """Match `Exp(x) / sum(Exp(x))`."""
    for numerator, other in operand_orders(node):
        exp = numerator.made_by("Exp")
        if exp is None:
            continue
        inverse = other.made_by("Reciprocal")
        divisor = other if node.op == "Div" else inverse and inverse.inputs[0]
        total = divisor and _reduction(divisor, "ReduceSum")
        if total and total.x is numerator:
            return Reduced(exp.inputs[0], total.axes)
    return None


def _log_sum_exp(value: Value) -> Reduced | None:
    log = value.made_by("Log")
    total = _reduction(log.inputs[0], "ReduceSum") if log else _reduction(value, "ReduceLogSum")
    exp = total and total.x.made_by("Exp")
    return Reduced(exp.inputs[0], total.axes) if total and exp else None


@PASS.rule("Div", "Mul")
def fuse_softmax(node: Node, build: Builder) -> Outcome:
    """`Exp(x - max)` divided by its sum becomes Softmax."""
    found = _normalized_exponential(node)
    x = found and _unshifted(*found)
    fused = _softmax(build, "Softmax", x, found.axes) if found and x else None
    return fused and if_smaller(node.output, fused)


@PASS.rule("Sub")
def fuse_log_softmax(node: Node, build: Builder) -> Outcome:
    """`x - max` less the logarithm of its summed exponentials becomes LogSoftmax."""
    shifted, offset = node.inputs
    found = _log_sum_exp(offset) if shifted.made_by("Sub") else None
    x = _unshifted(*found) if found and found.x is shifted else None
    fused = _softmax(build, "LogSoftmax", x, found.axes) if found and x else None
    return fused and if_smaller(node.output, fused)


@UNGUARDED.rule("Div", "Mul")
def fuse_unshifted_softmax(node: Node, build: Builder) -> Outcome:
    """`Exp(x)` divided by its sum becomes Softmax, which does not overflow."""
    found = _normalized_exponential(node)
    fused = found and _softmax(build, "Softmax", *found)
    return if_smaller(node.output, fused) if fused else None


@UNGUARDED.rule("Log", "Log1p")
def fuse_logarithm(log: Node, build: Builder) -> Outcome:
    """`Log(Softmax(x))` becomes LogSoftmax and `Log(1 + Exp(x))` Softplus, which both stay finite."""
    softmax = log.inputs[0].sole_producer("Softmax") if log.op == "Log" else None
    if softmax is not None:
        return build.op("LogSoftmax", softmax.inputs[0], axis=softmax.attr("axis"))
    x = softplus_input(log.output)
    return if_smaller(log.output, build.op("Softplus", x)) if x and x.dtype == dtypes.FLOAT else None


@UNGUARDED.rule("ReduceLogSum")
def fuse_log_sum_exp(node: Node, build: Builder) -> Outcome:
    """ReduceLogSum of an Exp becomes ReduceLogSumExp, which does not overflow."""
    exp, axes = node.inputs[0].sole_producer("Exp"), reduced_axes(node)
    if exp is None or axes is None:
        return None
    return build.reduce("ReduceLogSumExp", exp.inputs[0], axes, bool(node.attr("keepdims")))


@UNGUARDED.rule("Div")
def fuse_lp_normalization(div: Node, build: Builder) -> Outcome:
    """x over its L1 or L2 norm becomes LpNormalization, which gives 0 for `0 / 0`."""
    x, norm = div.inputs
    for p in (1, 2):
        found = _reduction(norm, f"ReduceL{p}")
        if found and found.x is x and len(found.axes) == 1 and x.dtype in REDUCED_TYPES:
            return if_smaller(div.output, build.op("LpNormalization", x, axis=found.axes[0], p=p))
    return None


@UNGUARDED.rule("Exp")
def fuse_sigmoid(exp: Node, build: Builder) -> Outcome:
    """`1 / (1 + Exp(-x))` becomes Sigmoid, which onnxruntime rounds to 0 far sooner."""
    add, neg = exp.output.sole_user("Add"), exp.inputs[0].made_by("Neg")
    if not (add and neg and exp.output.dtype in FUSED_TYPES and one_plus(add.output, "Exp")):
        return None
    quotient = add.output.sole_user("Reciprocal", "Div")
    if quotient is None or quotient.inputs[-1] is not add.output:
        return None
    if quotient.op == "Div" and scalar_beside(quotient.inputs[0], add.output) != 1:
        return None
    return {quotient.output: build.op("Sigmoid", neg.inputs[0])}
