"""Remove constant scales and shifts by folding them into the constants before or after them."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import reduced_axes
from onnxfold.passes.common.affine import Affine, affine_of
from onnxfold.passes.common.fusions import ends_integer_layer, ends_layer_norm, is_fused_factor
from onnxfold.passes.common.matching import base_of_square, keeps_shape, operand_orders, with_constant
from onnxfold.passes.common.sums import is_short_sum
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import is_recentred, rounds
from onnxfold.passes.scales import absorbing
from onnxfold.passes.scales.backward import absorb_backward, may_absorb_backward
from onnxfold.passes.scales.forward import absorb_forward, may_absorb_forward
from onnxfold.passes.scales.scaling import AFFINE_OPERATORS, ONE, ZERO, is_half, read_affine
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

SCALES = define_pass(
    "fold-scales", Phase.COMPACT, "Fold constant scales and shifts into weights, or into each other."
)


@SCALES.rule(*AFFINE_OPERATORS)
def fold_scale_backward(node: Node, build: Builder) -> Outcome:
    """A constant Mul, Div, Add, Sub or BatchNormalization goes into the weights or constants before it."""
    x = _variable_of(node)
    if x is None or not may_absorb_backward(x) or is_fused_factor(node, build):
        return None
    step = read_affine(node, build)
    found = None if step is None else absorb_backward(node, *step, build)
    if found is None or step is None or (rounds(step[1].scale) and is_recentred(node.output)):
        return None
    return {node.output: found[0], **found[1]}


@SCALES.rule(*AFFINE_OPERATORS)
def fold_scale_forward(node: Node, build: Builder) -> Outcome:
    """A constant Mul, Div, Add, Sub or BatchNormalization goes into the weights or constants after it."""
    if _variable_of(node) is None or not may_absorb_forward(node.output):
        return None
    if node.op == "BatchNormalization" and node.output.sole_user(*AFFINE_OPERATORS) is not None:
        return None  # It can absorb that node instead.
    step = read_affine(node, build)
    if step is None or is_quantized(node):
        return None
    fuses = build.target.fuses
    if is_fused_factor(node, build) or (fuses("layer-norm") and ends_layer_norm(node)):
        return None
    if fuses("integer-layer") and ends_integer_layer(node):
        return None
    found = absorb_forward({node.output: (node.inputs[step[0]], step[1])}, build)
    return None if found is None or (rounds(step[1].scale) and any(map(is_recentred, found))) else found


def _variable_of(node: Node) -> Value | None:
    """Return the operand of a float operator whose other operands are constants."""
    first, last = node.inputs[0], node.inputs[-1]
    if first.dtype not in dtypes.FLOATS or (first.const is last.const and first is not last):
        return None
    return first if first.const is None else last


@SCALES.rule("Add")
def fold_residual_into_gate(node: Node, build: Builder) -> Outcome:
    """`x + x * gate` is `x * (gate + 1)`, where the gate's own constants can take the 1."""
    if node.output.dtype not in dtypes.FLOATS or is_half(node.output.dtype):
        return None
    for x, gated in operand_orders(node):
        product = gated.sole_producer("Mul")
        if product is None or product.inputs.count(x) != 1:
            continue
        index = 1 - product.inputs.index(x)
        if (factor := product.inputs[index].const) is not None and not factor.summary.min > 0:
            continue  # An infinite `x` gives NaN here, as in `x + x * 0`.
        found = absorb_backward(product, index, Affine(ONE, ONE), build)
        if found is not None and not found[1]:
            return build.like(product, x, found[0])
    return None


@SCALES.rule("Add")
def fold_bias_into_shortcut(node: Node, build: Builder) -> Outcome:
    """In `f(y) + bias + y`, the norm that gives `y` takes the bias, and the layers of `f` take it off."""
    for branch, shortcut in operand_orders(node):
        source = shortcut.made_by("Add", "LayerNormalization")
        last = None if source is None else branch.sole_producer("Add", "Gemm")
        if source is None or last is None or source.graph is not node.graph:
            continue
        if (
            (source.op == "Add" and with_constant(source) is None)
            or is_quantized(source)
            or is_quantized(last)
        ):
            continue
        found = _without_bias(last, build)
        if found is None or not found[1].fits_shape(shortcut):
            continue
        shifted = _with_bias(source, found[1], build)
        if shifted is not None:
            undone = Affine(ONE, np.asarray(-found[1].shift))
            return absorb_forward({shortcut: (shifted, undone), branch: found}, build)
    return None


def _without_bias(node: Node, build: Builder) -> tuple[Value, Affine] | None:
    """Return a layer's bare product, and the bias."""
    if node.op == "Add":
        step = read_affine(node, build)
        is_layer = step is not None and node.inputs[step[0]].sole_producer("MatMul") is not None
        return (node.inputs[step[0]], step[1]) if step is not None and is_layer else None
    bias = node.input(2)
    if bias is None or bias.array is None or build.opset < 11 or not bias.array.any():
        return None
    shift = bias.array.astype(np.float64) * node.attr("beta")
    return build.like(node, *node.inputs[:2], beta=None), affine_of(ONE, shift)


def _with_bias(source: Node, bias: Affine, build: Builder) -> Value | None:
    if source.op != "Add":
        return absorbing.into_norm_output(source, bias, build)
    operands = with_constant(source)
    if operands is None or operands[1].scalar is not None or not bias.fits_shape(operands[1]):
        return None
    beta = absorbing.into_constant(operands[1], bias, build)
    return None if beta is None else build.like(source, operands[0], beta)


@SCALES.rule("Mul")
def fold_rms_weight(node: Node, build: Builder) -> Outcome:
    """An RMS norm spelt with Reciprocal, which runtimes do not fuse, leaves its factors to its readers."""
    weighting = node.output.sole_user("Mul")
    if weighting is None or node.output.dtype != dtypes.FLOAT:
        return None
    for x, inverse in operand_orders(node):
        found = _epsilon_of(inverse, x)
        step = None if found is None else read_affine(weighting, build)
        if found is None or step is None or not x.shape or not isinstance(count := x.shape[-1], int):
            continue
        if not is_short_sum(x, [-1], build):
            continue
        total = build.reduce("ReduceSumSquare", x, [-1])
        if total.producer and total.producer.input(1) and build.target.avoids("compound-reduction"):
            total = build.reduce("ReduceSum", build.op("Mul", x, x), [-1])
        length = build.op("Sqrt", build.op("Add", total, build.const(found * count, x.dtype)))
        weight = affine_of(step[1].scale * math.sqrt(count), ZERO)
        return absorb_forward({weighting.output: (build.op("Div", x, length), weight)}, build)
    return None


def _epsilon_of(inverse: Value, x: Value) -> float | None:
    """Return epsilon, where the value is `1 / sqrt(mean(x * x) + epsilon)` along the last axis."""
    reciprocal = inverse.sole_producer("Reciprocal")
    root = reciprocal and reciprocal.inputs[0].sole_producer("Sqrt")
    operands = root and with_constant(root.inputs[0].sole_producer("Add"))
    mean = operands[0].sole_producer("ReduceMean") if operands else None
    if not operands or mean is None or not mean.attr("keepdims") or reduced_axes(mean) != [(x.rank or 0) - 1]:
        return None
    epsilon: float | None = operands[1].scalar
    is_square = base_of_square(mean.inputs[0].sole_producer("Mul", "Pow")) is x
    return (
        epsilon
        if is_square and epsilon is not None and 0 <= epsilon <= 1 and keeps_shape(operands[1], x)
        else None
    )
