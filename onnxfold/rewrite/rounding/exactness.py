"""Prove that a value meets a threshold or a tie by chance alone."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import NORMS, RECTIFIERS, SUMS
from onnxfold.rewrite.rounding.learned import LAYERS, is_learned_bias, is_learned_layer, is_learned_table
from onnxfold.rewrite.rounding.upstream import SELECTING, Upstream, is_deviation


class Kind(IntEnum):
    EXACT = 0  # Elements may be particular numbers, or nothing is known.
    INEXACT_OR_ZERO = 1
    INEXACT = 2


_KEEPING = SELECTING | SUMS | {"Cast", "Neg", "Resize", "Upsample"}
_ZERO_KEEPING = RECTIFIERS | {"ReduceL1", "ReduceL2", "ReduceSumSquare", "RotaryEmbedding", "Sqrt"}
_FROM_FIRST = _KEEPING | _ZERO_KEEPING | NORMS | {"BatchNormalization", "Clip", "Pad", "Pow"}
_FROM_ALL = LAYERS | {"Add", "Attention", "Concat", "Div", "Max", "Min", "Mul", "Sub", "Sum", "Where"}


class Exactness(Upstream[Kind]):
    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[Node, bool] = {}

    def is_learned(self, node: Node) -> bool:
        if node.op in LAYERS and node not in self._layers:
            self._layers[node] = is_learned_layer(node)
        return self._layers.get(node, False)

    def _sources(self, node: Node) -> Iterable[Value]:
        if self.is_learned(node):
            return node.inputs[2:3]
        return node.inputs if node.op in _FROM_ALL else node.inputs[:1] if node.op in _FROM_FIRST else ()

    def _derive(self, value: Value) -> Kind:
        node = value.producer
        if node is None or not node.inputs or (value is not node.output and node.op != "Split"):
            return Kind.EXACT
        op, first = node.op, node.inputs[0]
        if op in LAYERS:
            product = Kind.INEXACT_OR_ZERO if self.is_learned(node) else self._product(node.inputs[:2])
            return self._added([product], node.inputs[2:3] if op in ("Conv", "ConvTranspose", "Gemm") else [])
        if op in SELECTING and is_learned_table(first.const):
            return Kind.INEXACT_OR_ZERO  # The row for padding is often zero.
        if op in _FROM_FIRST:
            return self._from_first(node, self.of(first))
        if op == "Sub" and min(map(self.of, node.inputs)) > Kind.EXACT:
            return Kind.INEXACT_OR_ZERO  # As in `x - max(x)`.
        if op in ("Add", "Sub", "Sum"):
            return self._added([], node.inputs)
        if op in ("Mul", "Div"):
            return self._scaled(node)
        if op == "Attention":
            return self._product(node.inputs[2:3])
        if op in _FROM_ALL:
            choices = node.inputs[op == "Where" :]
            return min(Kind.INEXACT_OR_ZERO if _is_zero(v) else self.of(v) for v in choices)
        return Kind.EXACT

    def _from_first(self, node: Node, kind: Kind) -> Kind:
        op, or_zero = node.op, min(kind, Kind.INEXACT_OR_ZERO)
        if op == "Cast":
            return kind if node.attr("to") in dtypes.FLOATS else Kind.EXACT
        if op in ("Clip", "Pad"):
            bounds = node.inputs[1:] if op == "Clip" else node.inputs[2:3]
            levels_off = node.version < 11 or not all(map(_is_zero, bounds))
            return Kind.EXACT if levels_off else or_zero
        if op == "Pow":
            return or_zero if (node.inputs[1].scalar or 0) > 0 else Kind.EXACT
        if op == "BatchNormalization":
            return _shifted(kind, node.inputs[2:4])
        if op in NORMS:
            return _shifted(or_zero, node.inputs[2:3])
        return kind if op in _KEEPING else or_zero

    def _product(self, factors: Iterable[Value]) -> Kind:
        return min(max(map(self.of, factors)), Kind.INEXACT_OR_ZERO)

    def _added(self, kinds: list[Kind], terms: list[Value]) -> Kind:
        kinds = kinds + [self.of(value) for value in terms if value.name and value.const is None]
        kind = Kind.INEXACT if Kind.INEXACT in kinds else min(kinds, default=Kind.EXACT)
        return _shifted(kind, [value for value in terms if value.const is not None])

    def _scaled(self, node: Node) -> Kind:
        for x, factor in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else (node.inputs,):
            if factor.const is not None:
                is_nonzero = factor.const.summary.min > 0 or factor.const.summary.max < 0
                return self.of(x) if is_nonzero else self._product([x])
            divisor = factor if node.op == "Div" else _inverted(factor)
            if divisor is not None:  # `x / max(x)` is 1 somewhere.
                return self._product([x]) if is_deviation(divisor) else Kind.EXACT
        return self._product(node.inputs)


def _inverted(value: Value) -> Value | None:
    node = value.producer
    if node is None or node.op not in ("Div", "Reciprocal"):
        return None
    return node.inputs[-1] if node.op == "Reciprocal" or node.inputs[0].const is not None else None


def _is_zero(value: Value) -> bool:
    return not value.name or (value.const is not None and value.const.uniform == 0)


def _shifted(kind: Kind, shifts: list[Value]) -> Kind:
    """A zero becomes the shift itself."""
    if kind is not Kind.INEXACT_OR_ZERO or all(map(_is_zero, shifts)):
        return kind
    return Kind.INEXACT if any(is_learned_bias(shift.const) for shift in shifts) else Kind.EXACT
