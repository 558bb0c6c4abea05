"""Recognise the parts of patterns that runtimes fuse on loading, and only while they are whole."""

from __future__ import annotations

import math

from onnxfold.ir import Node, Value
from onnxfold.ops.accessors import clip_bounds
from onnxfold.passes.common.matching import with_constant
from onnxfold.rewrite import Builder


def is_fused_factor(node: Node, build: Builder) -> bool:
    """Tell whether this is the constant factor of an activation that the runtime fuses."""
    if node.op not in ("Mul", "Div") or (operands := with_constant(node)) is None or not operands[1].scalar:
        return False
    factor = operands[1].scalar if node.op == "Mul" else 1 / operands[1].scalar
    neighbours = [node, node.output.sole_user("Mul"), operands[0].made_by("Mul")]
    factors = [value for near in neighbours if near is not None for value in near.inputs]
    if factor == 0.5:
        return build.target.fuses("gelu") and any(map(_is_gelu_gate, factors))
    clips = [clip for value in factors if (clip := value.made_by("Clip"))]
    return math.isclose(factor, 1 / 6, rel_tol=1e-3) and any(is_fused_ramp(clip, build) for clip in clips)


def _is_gelu_gate(value: Value) -> bool:
    add = value.made_by("Add")
    return add is not None and any(operand.made_by("Erf", "Tanh") for operand in add.inputs)


def is_fused_ramp(clip: Node, build: Builder) -> bool:
    """Tell whether this is the Clip of `x * Clip(x + 3, 0, 6) / 6`, and has to stay for want of HardSwish."""
    is_fused = build.target.portable or build.target.fuses("hard-swish")
    return is_fused and not build.has("HardSwish") and gates_hard_swish(clip)


def gates_hard_swish(clip: Node) -> bool:
    shift = with_constant(clip.inputs[0].made_by("Add"))
    if shift is None or shift[1].scalar != 3 or clip_bounds(clip, math.inf) != (0, 6):
        return False
    product = clip.output.sole_user("Mul", "Div")
    if product is not None and with_constant(product) is not None:
        product = product.output.sole_user("Mul")
    return product is not None and product.op == "Mul" and shift[0] in product.inputs


def ends_layer_norm(node: Node) -> bool:
    scale = node if node.op == "Mul" else _operand_made_by(node, "Mul")
    quotient = None if scale is None else _operand_made_by(scale, "Div")
    return quotient is not None and quotient.inputs[1].made_by("Sqrt") is not None


def ends_integer_layer(node: Node) -> bool:
    """Tell whether this is the scale or the bias in `Cast(product) * (input scale * weight scale) + bias`."""
    if node.op == "Mul":
        return any(map(_rescales_integers, node.output.users))
    return node.op == "Add" and any(_rescales_integers(value.producer) for value in node.inputs)


def _rescales_integers(node: Node | None) -> bool:
    cast = _operand_made_by(node, "Cast") if node is not None and node.op == "Mul" else None
    return cast is not None and cast.inputs[0].made_by("MatMulInteger", "ConvInteger") is not None


def _operand_made_by(node: Node, op: str) -> Node | None:
    return next((found for value in node.inputs if (found := value.made_by(op)) is not None), None)
