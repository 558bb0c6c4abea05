"""Arithmetic that does nothing, or that one operator does as well."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Node, dtypes
from onnxfold.ops.traits import LOGICAL, NEUTRAL, ROUNDING
from onnxfold.passes.algebra.definitions import ARITHMETIC
from onnxfold.passes.common.matching import is_filled_with, keeps_shape, operand_orders, with_constant
from onnxfold.passes.common.ranges import exact_integers, range_of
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


@ARITHMETIC.rule("Mul", "Div", exact=True)
def cancel_negated_factors(node: Node, build: Builder) -> Outcome:
    """`(-a) * (-b)` is `a * b`, and so for a quotient of floats."""
    left, right = (value.made_by("Neg") for value in node.inputs)
    if left is None or right is None or (node.op == "Div" and node.output.dtype not in dtypes.FLOATS):
        return None
    return build.like(node, left.inputs[0], right.inputs[0])


@ARITHMETIC.rule("Abs", exact=True)
def remove_needless_abs(node: Node, build: Builder) -> Outcome:
    """Abs of what cannot be negative goes, and so does a Neg before it."""
    x = node.inputs[0]
    if (inner := x.made_by("Neg", "Abs")) is not None:
        return x if inner.op == "Abs" else build.like(node, inner.inputs[0])
    return x if range_of(x).low >= 0 and not shows_sign_of_zero(node.output) else None


@ARITHMETIC.rule(*ROUNDING, exact=True)
def remove_needless_rounding(node: Node, build: Builder) -> Outcome:
    """Rounding what is already a whole number goes."""
    x = node.inputs[0]
    cast = x.made_by("Cast")
    from_integer = cast is not None and cast.inputs[0].dtype in dtypes.INTEGERS
    return x if from_integer or x.made_by(*ROUNDING, "Sign") or range_of(x).whole else None


@ARITHMETIC.rule("Add", "Sub", "Mul", "Div", exact=True)
def merge_integer_constants(node: Node, build: Builder) -> Outcome:
    """Two integer offsets, factors or positive divisors in a row become one."""
    dtype = node.output.dtype
    if dtype not in dtypes.INTEGERS or (outer := with_constant(node)) is None:
        return None
    is_offset = node.op in ("Add", "Sub")
    first = outer[0].sole_producer(*(("Add", "Sub") if is_offset else (node.op,)))
    if first is None or (inner := with_constant(first)) is None:
        return None
    x, constants = inner[0], (inner[1], outer[1])
    a, b = (np.array(value.ints or (), object) for value in constants)
    if not (a.size and b.size) or not (keeps_shape(*constants) or keeps_shape(*constants[::-1])):
        return None
    a, b = a.reshape(constants[0].static_shape or ()), b.reshape(constants[1].static_shape or ())
    if node.op == "Div" and min(a.min(), b.min()) < 1:
        return None
    merged = np.asarray(a * b if not is_offset else a + b if first.op == node.op else a - b, object)
    limits = exact_integers(dtype)
    if merged.min() < limits.low or merged.max() > limits.high:
        return None
    return build.like(first, x, build.const(merged, dtype))
