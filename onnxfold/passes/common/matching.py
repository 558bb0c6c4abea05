"""Small questions that rules ask about nodes."""

from __future__ import annotations

from collections.abc import Iterator

from onnxfold.ir import Node, Value
from onnxfold.ops.traits import COMMUTATIVE


def operand_orders(node: Node) -> Iterator[tuple[Value, Value]]:
    """Yield the two operands as given and, where the order does not matter, swapped."""
    left, right = node.inputs
    yield left, right
    if node.op in COMMUTATIVE:
        yield right, left


def with_constant(node: Node) -> tuple[Value, Value] | None:
    """Return (variable, constant) for `x op c`, and for `c op x` where the order does not matter."""
    return next(((x, c) for x, c in operand_orders(node) if x.const is None and c.const is not None), None)
