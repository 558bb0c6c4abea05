"""Einsum as the plain operator that it is. Few converters take it, and no runtime fuses it."""

from __future__ import annotations

from onnxfold.ir import Node, Value
from onnxfold.ops.einsum import equation_of
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.contractions import Move, Product, products
from onnxfold.passes.layout.definitions import EINSUMS
from onnxfold.rewrite import Builder, Outcome

# An Einsum transposes its operands too, so one such node beside the product is no more work.
_MAX_MOVES = 1


@EINSUMS.rule("Einsum", exact=True)
def einsum_to_product(node: Node, build: Builder) -> Outcome:
    """An Einsum of two operands becomes a MatMul or a Mul, if that needs one change of layout at most."""
    if len(node.inputs) != 2 or (equation := equation_of(node)) is None:
        return None
    ways = [way for way in products(node.inputs, *equation, build) if _moves(way, node) <= _MAX_MOVES]
    if not ways or (is_quantized(node) and _moves(ways[0], node)):
        return None
    if build.target.is_slow_at("constant-on-left"):
        ways.sort(key=lambda way: way.operands[0][0].const is not None)
    return min(ways, key=lambda way: _moves(way, node)).stage(build)


def _moves(way: Product, node: Node) -> int:
    """Count the nodes beside the product that will neither fold nor merge with a neighbour."""
    if is_quantized(node):  # Nothing merges across a quantizer.
        return sum(move.had != move.wanted for move in (way.result, *[move for _, move in way.operands]))
    count = _cost(way.result, node.output.sole_user("Transpose"))
    return count + sum(_cost(move, x.sole_producer("Transpose")) for x, move in way.operands if not _folds(x))


def _cost(move: Move, transpose: Node | None) -> int:
    return move.reshapes + (move.transposes and transpose is None)


def _folds(x: Value) -> bool:
    return x.const is not None and can_rewrite(x)


@EINSUMS.rule("Einsum", exact=True)
def einsum_to_transpose_or_sum(node: Node, build: Builder) -> Outcome:
    """An Einsum of one operand that only reorders axes, or only sums, becomes that operator."""
    if len(node.inputs) != 1 or (equation := equation_of(node)) is None:
        return None
    x, (term,), result = node.inputs[0], *equation
    summed = [axis for axis, label in enumerate(term) if label not in result]
    move = Move(term, result)
    if len(set(term)) < len(term) or (summed and move.transposes):
        return None
    return build.reduce("ReduceSum", x, summed, keepdims=False) if summed else move.stage(x, build)
