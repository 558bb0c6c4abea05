"""Fuse activations that treat the two signs of their input differently."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim_math import broadcasts_into
from onnxfold.passes.common.ranges import as_clamp
from onnxfold.passes.common.weights import fits
from onnxfold.passes.fuse.activations import PASS, feeds_arithmetic, softplus_input
from onnxfold.passes.fuse.formula import ARITHMETIC, GATE, Formula, Reader, X, scalar_beside, symbol
from onnxfold.passes.fuse.savings import FUSED_TYPES, if_smaller
from onnxfold.rewrite import Builder, Outcome

_POSITIVE, _NEGATIVE = symbol("positive"), symbol("negative")
_SOFTPLUS_IS_LINEAR_FROM = 17.0  # Here it differs from x by less than float32 can hold.
_SOFTPLUS_OVERFLOWS_FROM = 80.0


def _leaky(build: Builder, x: Value, slope: Any) -> Value | None:
    if slope is None or not fits(np.asarray(slope), x.dtype):
        return None
    if isinstance(slope, float):
        return build.op("LeakyRelu", x, alpha=slope)
    return (
        build.op("PRelu", x, build.const(slope, x.dtype, "slope"))
        if broadcasts_into(slope.shape, x.shape)
        else None
    )


def _slope(x: Value, scaled: Value) -> Any:
    formula = Reader(x, arrays=True).read(scaled) if scaled.made_by("Mul", "Div") else None
    return None if formula is None else formula.ratio(X, 0)


def _branches(where: Node) -> tuple[Value, float, Value] | None:
    """Read a Where as (x, threshold, other): x above the threshold, and the other value below."""
    test = where.inputs[0].made_by("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    if test is None or where.output.dtype not in FUSED_TYPES:
        return None
    swapped = test.inputs[0].const is not None
    x, bound = test.inputs[::-1] if swapped else test.inputs
    above, below = where.inputs[1:] if test.op.startswith("Greater") != swapped else where.inputs[:0:-1]
    threshold = scalar_beside(bound, x)
    return (x, threshold, below) if above is x and threshold is not None else None


@PASS.rule("Where")
def fuse_selected_rectifier(where: Node, build: Builder) -> Outcome:
    """`Where(x > 0, x, f(x))` becomes LeakyRelu, PRelu or Elu, and a Softplus loses its threshold."""
    if (branches := _branches(where)) is None:
        return None
    x, threshold, below = branches
    if _SOFTPLUS_IS_LINEAR_FROM <= threshold <= _SOFTPLUS_OVERFLOWS_FROM and softplus_input(below) is x:
        return build.op("Softplus", x) if x.dtype == dtypes.FLOAT else None  # Its Exp overflows in float16.
    if threshold != 0:
        return None
    exp = next((user for user, _ in x.uses if user.op == "Exp"), None) if len(x.uses) <= 4 else None
    formula = None if exp is None or exp.frozen else Reader(x, {exp.output: GATE}).read(below)
    if formula is not None and (alpha := formula.ratio(GATE - 1.0, 0)) is not None:
        return build.op("Elu", x, alpha=alpha)
    return _leaky(build, x, _slope(x, below))


@PASS.rule("Max")
def fuse_leaky_maximum(node: Node, build: Builder) -> Outcome:
    """`Max(x, alpha * x)` with alpha between 0 and 1 becomes LeakyRelu or PRelu."""
    if len(node.inputs) != 2 or node.output.dtype not in FUSED_TYPES:
        return None
    for x, scaled in (node.inputs, node.inputs[::-1]):
        slope = _slope(x, scaled)
        if slope is not None and np.all(slope > 0) and np.all(slope <= 1):
            fused = _leaky(build, x, slope)
            return fused and if_smaller(node.output, fused)
    return None


class _HalfReader(Reader):
    """Knows the positive and the negative part of x."""

    def other(self, node: Node) -> Formula | None:
        operand = _clamped_at_zero(node)
        formula = None if operand is None else self.read(operand)
        factor = None if formula is None else formula.ratio(X, 0)
        if not isinstance(factor, float):
            return None
        return (_POSITIVE if (factor > 0) == (node.op != "Min") else _NEGATIVE) * factor


def _clamped_at_zero(node: Node) -> Value | None:
    clamp = None if node.op == "Clip" else as_clamp(node)
    return clamp.x if clamp and 0 in clamp[1:] else None


@PASS.rule("Relu", "Max")
def fuse_summed_rectifier(node: Node, build: Builder) -> Outcome:
    """`Relu(x) + slope * Min(x, 0)` and `Relu(x) - slope * Relu(-x)` become LeakyRelu or PRelu."""
    x = _clamped_at_zero(node)
    if x is None or len(x.uses) < 2 or not feeds_arithmetic(node):
        return None
    total = node.output.sole_user(*ARITHMETIC)
    formula = None if total is None else _HalfReader(x, arrays=True).read(total.output)
    if total is None or formula is None or formula.terms.keys() != (_POSITIVE + _NEGATIVE).terms.keys():
        return None
    gain = formula.coefficient(_POSITIVE)
    fused = (
        _leaky(build, x, formula.coefficient(_NEGATIVE)) if isinstance(gain, float) and gain == 1 else None
    )
    return fused and if_smaller(total.output, fused)
