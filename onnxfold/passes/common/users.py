"""What the nodes around a value or a node make of it."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import EXTREMES, MOVING, PLAIN_REDUCTIONS, UNARY, UNSIGNED_AT_ZERO, named

_MAX_VISITS = 48
# These pass a zero on with its sign, or with the opposite one.
_SIGN_KEEPING = (
    MOVING
    | EXTREMES
    | PLAIN_REDUCTIONS
    | (UNARY - UNSIGNED_AT_ZERO)
    | named("Div Max Min Mod Mul Pow PRelu Where")
)


def reads_dequantized(node: Node) -> bool:
    """Tell whether a node reads a DequantizeLinear, of any domain."""
    return "DequantizeLinear" in [v.producer.operator.name for v in node.inputs if v.producer is not None]


def is_quantized(node: Node) -> bool:
    """Tell whether a node reads a DequantizeLinear or feeds a QuantizeLinear, and so must stay between."""
    readers = [reader.operator.name for value in node.outputs for reader, _ in value.uses]
    return "QuantizeLinear" in readers or reads_dequantized(node)


def shows_sign_of_zero(value: Value) -> bool:
    """Tell whether the value may be divided by, where -0 and 0 give opposite infinities."""
    if value.dtype not in dtypes.FLOATS:
        return False
    waiting = [value]
    seen: set[Node] = set()
    for current in waiting:
        for reader, index in current.uses:
            if _divides_by(reader, index) or len(seen) >= _MAX_VISITS:
                return True
            if reader not in seen:
                if reader.op in _SIGN_KEEPING:
                    waiting.extend(reader.outputs)
                elif reader.subgraphs:
                    waiting.extend(inner for body in reader.subgraphs for inner in body.inputs)
                elif not reader.op and (owner := reader.graph.owner) is not None:
                    waiting.extend([*owner.outputs, *reader.graph.inputs])
                seen.add(reader)
    return False


def _divides_by(reader: Node, index: int) -> bool:
    if reader.op == "Pow":
        return not index and (reader.inputs[1].scalar or -1) < 0
    return reader.op == "Reciprocal" or (reader.op == "Div" and index == 1)
