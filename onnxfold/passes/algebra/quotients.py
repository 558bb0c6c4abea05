"""Products with a reciprocal."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.algebra.definitions import FORMULAS
from onnxfold.passes.algebra.identities import is_filled_with, keeps_shape
from onnxfold.passes.common.matching import operand_orders
from onnxfold.rewrite import Builder, Outcome


@FORMULAS.rule("Mul", "Div")
def absorb_reciprocal(node: Node, build: Builder) -> Outcome:
    """For floats, `a * (1 / b)` is `a / b`, and `a / (1 / b)` is `a * b`."""
    for a, inverse in operand_orders(node):
        b = _inverted(inverse)
        if b is not None:
            return build.op("Div" if node.op == "Mul" else "Mul", a, b)
    return None


def _inverted(value: Value) -> Value | None:
    node = value.sole_producer("Reciprocal", "Div")
    if node is None or value.dtype not in dtypes.FLOATS:
        return None
    if node.op == "Reciprocal":
        return node.inputs[0]
    one, x = node.inputs
    return x if is_filled_with(one, 1) and keeps_shape(one, x) else None
