"""Move constants between a normalization and the layers that read it."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import reduced_axes
from onnxfold.passes.algebra.identities import keeps_shape
from onnxfold.passes.algebra.squares import base_of_square
from onnxfold.passes.common.affine import Affine
from onnxfold.passes.common.matching import operand_orders, with_constant
from onnxfold.passes.common.sums import is_short_sum
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.scales import absorbing
from onnxfold.passes.scales.definitions import SCALES
from onnxfold.passes.scales.forward import absorb_forward
from onnxfold.passes.scales.scaling import ONE, ZERO, affine_of, fits_shape, read_affine
from onnxfold.rewrite import Builder, Outcome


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
        if found is None or not fits_shape(found[1], shortcut):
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
    if operands is None or operands[1].scalar is not None or not fits_shape(bias, operands[1]):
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
        length = build.op("Sqrt", build.op("Add", total, build.const(found * count, x.dtype)))
        weight = affine_of(step[1].scale * math.sqrt(count), ZERO)
        return absorb_forward({weighting.output: (build.op("Div", x, length), weight)}, build)
    return None


def _epsilon_of(inverse: Value, x: Value) -> float | None:
    """Return epsilon, where the value is `1 / sqrt(mean(x * x) + epsilon)` along the last axis."""
    reciprocal = inverse.sole_producer("Reciprocal")
    root = reciprocal and reciprocal.inputs[0].sole_producer("Sqrt")
    add = root and root.inputs[0].sole_producer("Add")
    operands = add and with_constant(add)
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
