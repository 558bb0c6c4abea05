"""Small questions that rules ask about nodes."""

from __future__ import annotations

from typing import Any

from onnxfold.ir import Node, Tensor, Value
from onnxfold.ir.dim_math import broadcasts_into
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.traits import COMMUTATIVE


def operand_orders(node: Node) -> tuple[tuple[Value, Value], ...]:
    """Return the two operands as given and, where the order does not matter, swapped."""
    left, right = node.inputs
    return ((left, right), (right, left)) if node.op in COMMUTATIVE else ((left, right),)


def with_constant(node: Node | None) -> tuple[Value, Value] | None:
    """Return (variable, constant) for `x op c`, and for `c op x` where the order does not matter."""
    if node is None:
        return None
    left, right = node.inputs
    if left.const is None:
        return None if right.const is None else (left, right)
    return (right, left) if right.const is None and node.op in COMMUTATIVE else None


def keeps_shape(operand: Value, x: Value) -> bool:
    """Tell whether broadcasting with the operand leaves the shape of `x` as it is."""
    return operand.shape == () or broadcasts_into(operand.shape, x.shape)


def is_filled_with(value: Value, number: float) -> bool:
    const = value.const
    if const is None or not const.size:
        return False
    return bool(const.answer(_fill_of) == number)


def _fill_of(const: Tensor) -> Any:
    # The two ends settle most cases, and far sooner than a summary.
    differs = const.nbytes <= SMALL_BYTES and const.numpy().flat[0] != const.numpy().flat[-1]
    return None if differs else const.uniform


def base_of_square(node: Node | None) -> Value | None:
    """Return `x`, if the node is `x * x` or `x ** 2`."""
    if node is None:
        return None
    x, other = node.inputs
    return x if (other is x if node.op == "Mul" else other.scalar == 2 and keeps_shape(other, x)) else None


def is_single(value: Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)
