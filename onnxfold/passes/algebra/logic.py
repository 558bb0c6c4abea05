"""Identities of Not, And, Or, Xor, Where and the comparisons."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import LOGICAL
from onnxfold.passes.algebra.definitions import LOGIC
from onnxfold.passes.common.matching import is_filled_with, keeps_shape, operand_orders
from onnxfold.passes.common.ranges import NUMBERS, range_of
from onnxfold.rewrite import Builder, Outcome

_OPPOSITES = {
    "Less": "GreaterOrEqual",
    "Greater": "LessOrEqual",
    "LessOrEqual": "Greater",
    "GreaterOrEqual": "Less",
}


@LOGIC.rule("Not", exact=True)
def cancel_double_not(node: Node, build: Builder) -> Outcome:
    """Two Nots cancel."""
    inner = node.inputs[0].made_by("Not")
    return None if inner is None else inner.inputs[0]


@LOGIC.rule("Not", exact=True)
def invert_comparison(node: Node, build: Builder) -> Outcome:
    """Not of a comparison is the opposite comparison, where no NaN can occur; `x != 0` is a Cast."""
    test = node.inputs[0].sole_producer("Equal", "Xor", *_OPPOSITES)
    if test is None or test.inputs[0].dtype not in NUMBERS:
        return None
    if test.op in _OPPOSITES:
        opposite = _OPPOSITES[test.op]
        is_ordered = all(range_of(value).whole for value in test.inputs)
        return build.op(opposite, *test.inputs) if is_ordered and build.has(opposite) else None
    if test.inputs[0].dtype == dtypes.BOOL:
        return build.op("Equal" if test.op == "Xor" else "Xor", *test.inputs)
    for x, zero in operand_orders(test):
        if is_filled_with(zero, 0) and keeps_shape(zero, x):
            return build.cast(x, dtypes.BOOL)
    return None


@LOGIC.rule(*LOGICAL, "Equal", exact=True)
def remove_constant_truth(node: Node, build: Builder) -> Outcome:
    """And, Or, Xor or Equal with all true or all false is the other operand, its Not or the constant."""
    if node.inputs[0].dtype != dtypes.BOOL:
        return None
    if node.op in ("And", "Or") and node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    for x, operand in operand_orders(node):
        truth = None if operand.const is None else operand.const.uniform
        if truth is None:
            continue
        if bool(truth) == (node.op in ("And", "Equal")):
            return x if keeps_shape(operand, x) else None
        if node.op in ("Xor", "Equal"):
            return build.op("Not", x) if keeps_shape(operand, x) else None
        return operand if keeps_shape(x, operand) else None
    return None


@LOGIC.rule("Or", exact=True)
def merge_less_or_equal(node: Node, build: Builder) -> Outcome:
    """`a < b or a == b` is `a <= b`, and so for Greater."""
    for first, second in operand_orders(node):
        order, equal = first.made_by("Less", "Greater"), second.made_by("Equal")
        if order is not None and equal is not None and set(order.inputs) == set(equal.inputs):
            merged = f"{order.op}OrEqual"
            return build.op(merged, *order.inputs) if build.has(merged) else None
    return None


@LOGIC.rule("Where", exact=True)
def swap_negated_where(node: Node, build: Builder) -> Outcome:
    """Where on a Not swaps its branches instead."""
    condition, yes, no = node.inputs
    negation = condition.made_by("Not")
    return None if negation is None else build.like(node, negation.inputs[0], no, yes)


@LOGIC.rule("Where", exact=True)
def resolve_where(node: Node, build: Builder) -> Outcome:
    """Where with a uniform condition or equal branches is that branch, if it has the result's shape."""
    condition, yes, no = node.inputs
    truth = True if yes is no else None if condition.const is None else condition.const.uniform
    if truth is None:
        return None
    chosen = yes if truth else no
    return chosen if _decides_shape(chosen, node) else None


def _decides_shape(operand: Value, node: Node) -> bool:
    return all(value is operand or keeps_shape(value, operand) for value in node.inputs)
