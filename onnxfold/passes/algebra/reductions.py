"""Reductions that follow each other, and those that are spelt out."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Node, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.accessors import reduced_axes
from onnxfold.passes.algebra.definitions import ARITHMETIC, FORMULAS
from onnxfold.passes.common.matching import keeps_shape, with_constant
from onnxfold.passes.common.sums import is_short_sum
from onnxfold.passes.scales.scaling import FULL_FLOATS
from onnxfold.rewrite import Builder, Outcome

_NESTING = ("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean")


@ARITHMETIC.rule(*_NESTING)
def merge_reductions(node: Node, build: Builder) -> Outcome:
    """Two maxima, minima, sums or means in a row become one over the axes of both."""
    first = node.inputs[0].sole_producer(node.op)
    if first is None or first.attr("keepdims") != node.attr("keepdims"):
        return None
    x, inner, outer = first.inputs[0], reduced_axes(first), reduced_axes(node)
    if not inner or not outer or x.shape is None:
        return None
    if not node.attr("keepdims"):
        remaining = [axis for axis in range(len(x.shape)) if axis not in inner]
        outer = [remaining[axis] for axis in outer]
    axes = sorted({*inner, *outer})
    if axes != list(range(axes[0], axes[-1] + 1)) and build.target.is_slow_at("reduce-apart-axes"):
        return None
    if node.op in ("ReduceMax", "ReduceMin"):
        build.declare_exact()
    elif x.dtype not in FULL_FLOATS or not is_short_sum(x, axes, build):
        return None  # Two short sums are more exact than one long one.
    return build.reduce(node.op, x, axes, bool(node.attr("keepdims")))


@FORMULAS.rule("Mul", "Div")
def sum_over_count_to_mean(node: Node, build: Builder) -> Outcome:
    """A ReduceSum divided by the number of its terms is a ReduceMean."""
    operands = with_constant(node)
    total = None if operands is None else operands[0].sole_producer("ReduceSum")
    if operands is None or total is None:
        return None
    x, axes, number = total.inputs[0], reduced_axes(total), operands[1].scalar
    if not axes or x.shape is None or x.dtype not in FULL_FLOATS or not keeps_shape(*operands[::-1]):
        return None
    count = math.prod(x.shape[axis] for axis in axes)
    if not isinstance(count, int) or not is_nonzero(count):
        return None
    if number != np.asarray(count if node.op == "Div" else 1 / count, dtypes.to_numpy(x.dtype)).item():
        return None
    return build.reduce("ReduceMean", x, axes, bool(total.attr("keepdims")))
