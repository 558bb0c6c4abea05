"""Fuse activations: polynomials in their input and one non-linear node, and rectifiers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim_math import broadcasts_into
from onnxfold.ops.accessors import clip_bounds
from onnxfold.passes.common.fusions import is_fused_ramp
from onnxfold.passes.common.ranges import as_clamp
from onnxfold.passes.common.weights import fits
from onnxfold.passes.fuse.formula import (
    ARITHMETIC,
    GATE,
    MAX_OFFSET,
    SAME,
    Formula,
    Reader,
    X,
    is_close,
    one_plus,
    rounded,
    scalar_beside,
    softplus_input,
    sources,
    symbol,
)
from onnxfold.passes.fuse.gelu import GELU, gelu_input
from onnxfold.passes.fuse.hint import suggest_higher_opset
from onnxfold.passes.fuse.savings import FUSED_TYPES, if_smaller, smallest, times
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "fuse-activations", Phase.FUSE, "Fuse HardSigmoid, HardSwish, Gelu, LeakyRelu, PRelu, Mish and the like."
)

_SEVEN_DIGITS = 3e-7  # Exporters write a sixth as 0.1666667.
_POSITIVE, _NEGATIVE = symbol("positive"), symbol("negative")
_SOFTPLUS_IS_LINEAR_FROM = 17.0  # Here it differs from x by less than float32 can hold.
_SOFTPLUS_OVERFLOWS_FROM = 80.0
PASS.finish(suggest_higher_opset)


def feeds_arithmetic(gate: Node) -> bool:
    output = gate.output
    return output.dtype in FUSED_TYPES and any(user.op in ARITHMETIC for user, _ in output.uses)


def replace_multiple(
    build: Builder, x: Value, gate: Value, wanted: Formula, fused: Callable[[], Value]
) -> Outcome:
    """Replace the arithmetic after `gate` that gives a multiple of `wanted`, which is what `fused` stages."""
    chain = Reader(x, {gate: GATE}).find(gate, lambda formula: formula.ratio(wanted, SAME))
    if not chain:
        return None
    result = fused()
    return smallest({root: times(build, result, factor)} for root, factor in chain)


@PASS.rule("Erf", "Tanh")
def fuse_gelu(gate: Node, build: Builder) -> Outcome:
    """`x * (1 + erf(x / sqrt 2)) / 2`, or its tanh approximation, becomes Gelu."""
    if not (build.has("Gelu") and feeds_arithmetic(gate)):
        return None
    x = gelu_input(gate)
    if x is None:
        return None
    form = None if gate.op == "Erf" else "tanh"
    return replace_multiple(build, x, gate.output, GELU, lambda: build.op("Gelu", x, approximate=form))


def _times_hard_sigmoid(build: Builder, x: Value, alpha: float, beta: float) -> Value:
    if _is_hard_swish(build, x, alpha, beta):
        return build.op("HardSwish", x)
    return build.op("Mul", x, build.op("HardSigmoid", x, alpha=alpha, beta=beta))


def _is_hard_swish(build: Builder, x: Value, alpha: float, beta: float) -> bool:
    is_sixth = is_close(alpha, 1 / 6, _SEVEN_DIGITS) or rounded(alpha, x) == rounded(1 / 6, x)
    return build.has("HardSwish") and is_sixth and beta == 0.5


@PASS.rule("Clip")
def fuse_hard_sigmoid(clip: Node, build: Builder) -> Outcome:
    """A clipped ramp from 0 to 1 becomes HardSigmoid, and its product with x becomes HardSwish."""
    argument = clip.inputs[0]
    if clip.output.dtype not in FUSED_TYPES or not (argument.made_by(*ARITHMETIC) or feeds_arithmetic(clip)):
        return None
    if is_fused_ramp(clip, build):
        return None
    low, high = clip_bounds(clip, math.inf) or (0, 0)
    if not -16 <= low < high <= 16:  # Shifting a far-off bound to 0 would cost precision.
        return None
    unit = (GATE - low) * (1 / (high - low))
    ramps = []
    for x in sources(argument, limit=4):
        formula = Reader(x).read(argument)
        slope = None if formula is None else formula.varying.ratio(X, 0)
        if formula is None or slope is None or not abs(formula.constant) <= MAX_OFFSET:
            break
        ramps.append((x, slope / (high - low), (formula.constant - low) / (high - low)))
        if len(x.uses) > 1:
            break
    if not ramps:
        return None
    x, alpha, beta = ramps[-1]
    gated = replace_multiple(
        build, x, clip.output, X * unit, lambda: _times_hard_sigmoid(build, x, alpha, beta)
    )
    if gated is not None:
        return gated
    # A factor that is left over is no gain: without it, the layer before may absorb the ramp.
    results = [(clip.output, GATE), *Reader(x, {clip.output: GATE}).derived(clip.output)]
    return smallest(
        {root: build.op("HardSigmoid", x, alpha=alpha, beta=beta)}
        for root, formula in results
        if _spans_zero_to_one(formula, low, high, x)
    )


def _spans_zero_to_one(formula: Formula, low: float, high: float, x: Value) -> bool:
    """Tell whether arithmetic on a Clip's result takes its ends to exactly 0 and 1."""
    slope = formula.varying.ratio(GATE, 0)
    if slope is None:
        return False
    bottom, top = (rounded(rounded(slope * end, x) + formula.constant, x) for end in (low, high))
    return (bottom, top) == (0, 1)


@PASS.rule("HardSigmoid")
def fuse_hard_swish(gate: Node, build: Builder) -> Outcome:
    """`x * HardSigmoid(x)` with a slope of 1/6 becomes HardSwish."""
    x = gate.inputs[0]
    if not (feeds_arithmetic(gate) and _is_hard_swish(build, x, gate.attr("alpha"), gate.attr("beta"))):
        return None
    return replace_multiple(build, x, gate.output, X * GATE, lambda: build.op("HardSwish", x))


@PASS.rule("Sigmoid")
def fuse_swish(gate: Node, build: Builder) -> Outcome:
    """`x * Sigmoid(alpha * x)` becomes Swish, at an opset where the target has a kernel for it."""
    if not (build.has("Swish") and feeds_arithmetic(gate)):
        return None
    x = next((value for value in sources(gate.inputs[0], limit=3) if len(value.uses) > 1), None)
    formula = None if x is None else Reader(x).read(gate.inputs[0])
    alpha = None if formula is None else formula.ratio(X, 0)
    if x is None or alpha is None:
        return None
    return replace_multiple(build, x, gate.output, X * GATE, lambda: build.op("Swish", x, alpha=alpha))


@PASS.rule("Tanh")
def fuse_mish(gate: Node, build: Builder) -> Outcome:
    """`x * Tanh(Softplus(x))` becomes Mish."""
    x = softplus_input(gate.inputs[0])
    if x is None or not (build.has("Mish") and feeds_arithmetic(gate)):
        return None
    return replace_multiple(build, x, gate.output, X * GATE, lambda: build.op("Mish", x))


@PASS.rule("Div")
def fuse_softsign(div: Node, build: Builder) -> Outcome:
    """`x / (1 + Abs(x))` becomes Softsign."""
    x, divisor = div.inputs
    return build.op("Softsign", x) if x.dtype in FUSED_TYPES and one_plus(divisor, "Abs") is x else None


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
