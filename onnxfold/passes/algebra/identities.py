"""Arithmetic that does nothing, or that one operator does as well."""

from __future__ import annotations

import math

from onnxfold.ir import Node, dtypes
from onnxfold.ops.traits import LOGICAL, NEUTRAL
from onnxfold.passes.algebra.definitions import ARITHMETIC
from onnxfold.passes.common.matching import is_filled_with, keeps_shape, operand_orders
from onnxfold.passes.common.users import shows_sign_of_zero
from onnxfold.rewrite import Builder, Outcome

# Runtimes have Add and Sub for these at every opset.
_COMMON_TYPES = dtypes.FLOATS | {dtypes.INT32, dtypes.INT64}


@ARITHMETIC.rule(*NEUTRAL.keys() - LOGICAL, exact=True)
def remove_neutral_operand(node: Node, build: Builder) -> Outcome:
    """`x + 0`, `x - 0`, `x * 1`, `x / 1` and `x ** 1` are `x`, unless the constant enlarges the result."""
    for x, operand in operand_orders(node):
        if is_filled_with(operand, NEUTRAL[node.op]) and keeps_shape(operand, x):
            return None if node.op in ("Add", "Sub") and shows_sign_of_zero(node.output) else x
    return None


@ARITHMETIC.rule("Sum", "Max", "Min", exact=True)
def drop_neutral_operands(node: Node, build: Builder) -> Outcome:
    """Sum loses its zeros, and Max and Min their repeated operands and the infinities that never win."""
    neutral = {"Sum": 0, "Max": -math.inf, "Min": math.inf}[node.op]
    operands = node.inputs if node.op == "Sum" else list(dict.fromkeys(node.inputs))
    needed = [value for value in operands if not is_filled_with(value, neutral)]
    if not needed or len(needed) == len(node.inputs) or shows_sign_of_zero(node.output):
        return None
    if not all(keeps_shape(value, needed[0]) for value in operands if is_filled_with(value, neutral)):
        return None
    return needed[0] if len(needed) == 1 else build.like(node, *needed)


@ARITHMETIC.rule("Neg", exact=True)
def cancel_negation(node: Node, build: Builder) -> Outcome:
    """`-(-x)` is `x`, and `-(a - b)` is `b - a`."""
    if (inner := node.inputs[0].made_by("Neg")) is not None:
        return inner.inputs[0]
    difference = node.inputs[0].sole_producer("Sub")
    if difference is None or shows_sign_of_zero(node.output):
        return None
    return build.like(difference, *difference.inputs[::-1])


@ARITHMETIC.rule("Add", "Sub", exact=True)
def absorb_negated_term(node: Node, build: Builder) -> Outcome:
    """`a + (-b)` is `a - b`, and `a - (-b)` is `a + b`."""
    for a, b in operand_orders(node):
        if (negation := b.sole_producer("Neg")) is not None and b.dtype in _COMMON_TYPES:
            return build.op("Sub" if node.op == "Add" else "Add", a, negation.inputs[0])
    return None
