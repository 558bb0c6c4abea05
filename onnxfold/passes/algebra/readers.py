"""What the readers of a value make of a change in its last bit."""

from __future__ import annotations

from collections.abc import Callable

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.common.operators import RESHAPES

_MAX_VISITS = 48
# These pass an exact number, such as an integer or a zero, on as an exact number.
_TRANSPARENT = RESHAPES | {
    "Abs", "Add", "Cast", "Clip", "Concat", "Div", "Expand", "Gather", "Identity", "Max", "Min", "Mul", "Neg",
    "ReduceMax", "ReduceMin", "Relu", "Slice", "Split", "Sqrt", "Sub", "Tile", "Transpose", "Where",
}  # fmt: skip
_STEPWISE = frozenset({
    "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod",
    "QuantizeLinear", "Range", "Round", "Sign",
})  # fmt: skip


def feeds_a_step(value: Value) -> bool:
    """Tell whether the value is soon rounded or compared, as in `floor(size * 2 / 3)`.

    One ulp can then change an integer, so the arithmetic before it keeps its order.
    """
    return _reaches(value, _is_step)


def shows_sign_of_zero(value: Value) -> bool:
    """Tell whether the value is divided by, where -0 and 0 give opposite infinities."""
    return value.dtype in dtypes.FLOATS and any(
        (reader.op == "Div" and index == 1) or reader.op == "Reciprocal" for reader, index in value.uses
    )


def is_quantized(node: Node) -> bool:
    """Tell whether the node reads a DequantizeLinear, so that runtimes compute it on integers."""
    return any(
        value.producer is not None and value.producer.op == "DequantizeLinear" for value in node.inputs
    )


def _is_step(reader: Node, index: int) -> bool:
    if reader.op == "Cast":
        return reader.attr("to") not in dtypes.FLOATS
    return reader.op in _STEPWISE or (index > 0 and reader.op in ("Resize", "Upsample"))


def _reaches(value: Value, is_goal: Callable[[Node, int], bool]) -> bool:
    waiting = [value]
    seen: set[Node] = set()
    for current in waiting:
        for reader, index in current.uses:
            if is_goal(reader, index):
                return True
            if len(seen) >= _MAX_VISITS:
                return False
            if reader not in seen:
                seen.add(reader)
                if reader.op in _TRANSPARENT:
                    waiting.extend(reader.outputs)
    return False
