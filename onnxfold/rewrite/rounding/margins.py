"""Prove that a value keeps clear of zero, however the nodes before it round."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import NONNEGATIVE, POSITIVE, SUMS
from onnxfold.rewrite.rounding.upstream import SELECTING, Upstream


class Margin(IntEnum):
    NONE = 0
    NONNEGATIVE = 1  # An error in a zero is passed on in full, as by Relu.
    SQUARES = 2  # A sum of squares, which squares that error too.
    POSITIVE = 3


# A smaller guard would not drown the error in a zero, as in `log(relu(x) + 1e-12)`.
_WIDE_GUARD = 2.0**-10
LEAST_EPSILON = 9e-7  # The same for a sum of squares, by whose root a vector of zeros is divided.
_OWN = {
    **dict.fromkeys(NONNEGATIVE | {"Sigmoid"}, Margin.NONNEGATIVE),
    **dict.fromkeys(POSITIVE, Margin.POSITIVE),
    "ReduceSumSquare": Margin.SQUARES,
}
_KEEPING = SELECTING | SUMS | {"Cast", "Reciprocal", "Sqrt"}
_COMBINING = frozenset({"Add", "Clip", "Concat", "Div", "Max", "Mul", "Pow", "Sum"})


class Margins(Upstream[Margin]):
    def _sources(self, node: Node) -> Iterable[Value]:
        return node.inputs if node.op in _COMBINING else node.inputs[:1] if node.op in _KEEPING else ()

    def _derive(self, value: Value) -> Margin:
        if value.const is not None:
            low = value.const.summary.min if value.dtype in dtypes.FLOATS else -1
            return Margin.POSITIVE if low > 0 else Margin.SQUARES if low == 0 else Margin.NONE
        node = value.producer
        if node is None or not node.inputs:
            return Margin.NONE
        op = node.op
        if op in _KEEPING:
            margin = self.of(node.inputs[0])
            keeps = op != "Cast" or node.attr("to") in dtypes.FLOATS
            is_root = op == "Sqrt" and margin is Margin.SQUARES
            return Margin.NONNEGATIVE if is_root else margin if keeps else Margin.NONE
        if op not in _COMBINING:
            return _OWN.get(op, Margin.NONE)
        if op == "Pow":
            if (power := node.inputs[1].scalar) is not None and power > 0 and power % 2 == 0:
                return max(self.of(node.inputs[0]), Margin.SQUARES)
            return Margin.POSITIVE if self.of(node.inputs[0]) is Margin.POSITIVE else Margin.NONE
        if op == "Mul" and node.inputs[0] is node.inputs[1]:
            return max(self.of(node.inputs[0]), Margin.SQUARES)
        if op in ("Concat", "Div", "Mul"):
            return min(map(self.of, node.inputs))
        return self._guarded(node)

    def _guarded(self, node: Node) -> Margin:
        """Read a sum or a maximum, in which a constant may guard against zero."""
        terms = node.inputs[:2] if node.op == "Clip" else node.inputs
        if node.op == "Clip" and (top := node.input(2)) is not None and self.of(top) is not Margin.POSITIVE:
            return Margin.NONE
        guards = [v.const.summary.min for v in terms if v.const is not None and v.dtype in dtypes.FLOATS]
        if node.op == "Clip" and node.version < 11:
            guards = [min(node.attr("min"), node.attr("max"))]
        guard = min(guards, default=None)
        margin = min((self.of(v) for v in terms if v.const is None), default=Margin.NONE)
        if guard is None:
            return margin
        if not guard >= 0:
            return Margin.NONE
        if node.op in ("Clip", "Max"):
            margin = max(margin, Margin.NONNEGATIVE)
        is_guarded = guard >= _WIDE_GUARD or (guard >= LEAST_EPSILON and margin is Margin.SQUARES)
        return Margin.POSITIVE if margin and is_guarded else margin
