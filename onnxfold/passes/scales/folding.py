"""Remove constant scales and shifts by folding them into the constants before or after them."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.common.affine import Affine
from onnxfold.passes.common.cancellation import is_recentred, rounds
from onnxfold.passes.common.matching import operand_orders
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.scales.backward import absorb_backward, may_absorb_backward
from onnxfold.passes.scales.definitions import SCALES
from onnxfold.passes.scales.forward import absorb_forward, may_absorb_forward
from onnxfold.passes.scales.scaling import AFFINE_OPERATORS, ONE, is_half, read_affine
from onnxfold.rewrite import Builder, Outcome


@SCALES.rule(*AFFINE_OPERATORS)
def fold_scale_backward(node: Node, build: Builder) -> Outcome:
    """A constant Mul, Div, Add, Sub or BatchNormalization goes into the weights or constants before it."""
    x = _variable_of(node)
    if x is None or not may_absorb_backward(x):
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
    if (fuses("gelu") and ends_gelu(node)) or (fuses("layer-norm") and _ends_layer_norm(node)):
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


def ends_gelu(node: Node) -> bool:
    """Tell whether this is the factor of one half, wherever it stands in `x * (1 + erf(...)) / 2`."""
    if node.op not in ("Mul", "Div") or not any(value.scalar in (0.5, 2) for value in node.inputs):
        return False
    neighbours = [node.output.sole_user("Mul"), *[value.made_by("Mul") for value in node.inputs]]
    return any(_is_gelu_gate(v) for near in (node, *neighbours) if near is not None for v in near.inputs)


def _is_gelu_gate(value: Value) -> bool:
    add = value.made_by("Add")
    return add is not None and any(operand.made_by("Erf", "Tanh") for operand in add.inputs)


def _ends_layer_norm(node: Node) -> bool:
    scale = node if node.op == "Mul" else _operand_made_by(node, "Mul")
    quotient = None if scale is None else _operand_made_by(scale, "Div")
    return quotient is not None and quotient.inputs[1].made_by("Sqrt") is not None


def _operand_made_by(node: Node, op: str) -> Node | None:
    return next((found for value in node.inputs if (found := value.made_by(op)) is not None), None)
