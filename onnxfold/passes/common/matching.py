"""Small questions that rules ask about nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfold.ir import Node, Value
from onnxfold.passes.common.operators import COMMUTATIVE


def operand_orders(node: Node) -> Iterator[tuple[Value, Value]]:
    """Yield the two operands as given and, where the order does not matter, swapped."""
    left, right = node.inputs
    yield left, right
    if node.op in COMMUTATIVE:
        yield right, left


def with_constant(node: Node) -> tuple[Value, Value] | None:
    """Return (variable, constant) for `x op c`, and for `c op x` where the order does not matter."""
    return next(((x, c) for x, c in operand_orders(node) if x.const is None and c.const is not None), None)


def from_front(axes: Sequence[int] | None, rank: int | None) -> list[int] | None:
    """Count axes from the front; None where they are unknown, out of range or repeated."""
    if axes is None or (rank is None and any(axis < 0 for axis in axes)):
        return None
    if rank is not None:
        if not all(-rank <= axis < rank for axis in axes):
            return None
        axes = [axis % rank for axis in axes]
    return list(axes) if len(set(axes)) == len(axes) else None


def permutation(transpose: Node) -> list[int] | None:
    """Return a Transpose's `perm`, whose default reverses the axes."""
    perm, rank = transpose.attr("perm"), transpose.inputs[0].rank
    if perm is None:
        return None if rank is None else list(reversed(range(rank)))
    return list(perm) if sorted(perm) == list(range(len(perm))) else None
