"""Respell reductions and elementwise operators."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Node, dtypes
from onnxfold.ops.accessors import clip_bounds, given_axes, reduced_axes
from onnxfold.passes.respell.definitions import respells
from onnxfold.rewrite import Builder, Outcome


@respells("extreme-of-axes")
def reduce_axis_by_axis(node: Node, build: Builder) -> Outcome:
    """A ReduceMax or ReduceMin of several axes takes one at a time."""
    x = node.inputs[0]
    for axis in reversed(reduced_axes(node) or ()):
        x = build.reduce(node.op, x, [axis], bool(node.attr("keepdims")))
    return None if x is node.inputs[0] else x


@respells("compound-reduction")
def spell_out_reduction(node: Node, build: Builder) -> Outcome:
    """ReduceL1, ReduceL2, ReduceSumSquare and ReduceLogSum become a ReduceSum between their other steps."""
    x, axes = node.inputs[0], given_axes(node)
    # The parts would overflow float16, and Exp any type.
    if not axes or x.dtype not in (dtypes.FLOAT, dtypes.DOUBLE) or node.op == "ReduceLogSumExp":
        return None
    if node.op != "ReduceLogSum":
        x = build.op("Abs", x) if node.op == "ReduceL1" else build.op("Mul", x, x)
    total = build.reduce("ReduceSum", x, axes, bool(node.attr("keepdims")))
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(node.op)
    return build.op(last, total) if last else total


@respells("integer-clip")
def clip_in_float(node: Node, build: Builder) -> Outcome:
    """Integers are clipped as floats, where these hold every number between the bounds."""
    bounds = clip_bounds(node, math.inf)
    return None if bounds is None else build.clip_as_floats(node.inputs[0], *bounds)


@respells("gelu-approximated")
def hide_exact_gelu(node: Node, build: Builder) -> Outcome:
    """A Gelu is spelt with `erf - (-1)`, which the runtime does not swap for the tanh approximation."""
    x = next((value for value in node.inputs if value.const is None), None)
    if x is None or not x.dtype:
        return None
    if node.op == "Add":
        return build.op("Sub", x, build.derive(np.negative, node.inputs[node.inputs[0] is x]))
    root, minus_one, half = (build.const(number, x.dtype) for number in (math.sqrt(2), -1, 0.5))
    gate = build.op("Sub", build.op("Erf", build.op("Div", x, root)), minus_one)
    return build.op("Mul", build.op("Mul", x, half), gate)


@respells("vector-arithmetic")
def compute_on_one_row(node: Node, build: Builder) -> Outcome:
    """Arithmetic on a vector and a constant works on a matrix of one row."""
    if any(value.rank != 1 for value in node.inputs if value.const is None):
        return None
    operands = [value if value.const is not None else build.unsqueeze(value, [0]) for value in node.inputs]
    return build.squeeze(build.like(node, *operands), [0])


@respells("mish")
def spell_out_mish(node: Node, build: Builder) -> Outcome:
    """Mish becomes `x * Tanh(Softplus(x))`."""
    x = node.inputs[0]
    return build.op("Mul", x, build.op("Tanh", build.op("Softplus", x)))


@respells("softsign")
def spell_out_softsign(node: Node, build: Builder) -> Outcome:
    """Softsign becomes `x / (Abs(x) + 1)`."""
    x = node.inputs[0]
    return (
        build.op("Div", x, build.op("Add", build.op("Abs", x), build.const(1, x.dtype))) if x.dtype else None
    )
