"""Prove that what a normalization reads is no raw data, which may lie far from zero beside its spread."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxfold.ir import Node, Tensor, Value, dtypes
from onnxfold.ops.accessors import output_channels
from onnxfold.ops.traits import MEANS, NORMS, RECTIFIERS, SQUASHING
from onnxfold.rewrite import Context
from onnxfold.rewrite.rounding.learned import LAYERS, is_learned_layer, is_learned_table
from onnxfold.rewrite.rounding.upstream import SELECTING, Upstream, is_deviation

RAW = 0
BOUNDED = 1  # Its size does not grow with any input's. A higher number is the width of a layer.
CENTRED = -1  # Bounded, and spread around zero by learned weights or a normalization.

_KEEPING = SELECTING | RECTIFIERS | MEANS | {"Cast", "Neg", "Pad", "Resize"}
_JOINING = frozenset({"Add", "Concat", "Div", "Mul", "Sub", "Sum"})
_MAX_CONSTANT = 64
_MAX_MEAN = 4  # In standard deviations.


class Origins(Upstream[int]):
    """Learned weights of both signs spread an offset over their features, whose mean is then small."""

    def _sources(self, node: Node) -> Iterable[Value]:
        if node.op in _KEEPING:
            return node.inputs[:1]
        return node.inputs[:3] if node.op in LAYERS or node.op == "Attention" else node.inputs

    def _derive(self, value: Value) -> int:
        node = value.producer
        if node is None or not node.inputs:
            return RAW
        op, first = node.op, node.inputs[0]
        if op in SQUASHING or value.dtype == dtypes.BOOL:
            return BOUNDED
        if op in SELECTING and is_learned_table(first.const):
            return CENTRED
        if op in _KEEPING:
            return self.of(first)
        if op in NORMS or (op == "Div" and is_deviation(node.inputs[1])):
            return RAW if op != "Div" and _is_offset(node.input(2)) else CENTRED
        if op in LAYERS:
            return self._of_layer(node)
        if op == "Attention":
            return self.of(node.inputs[2])
        return self._joined(node) if op in _JOINING else RAW

    def _of_layer(self, node: Node) -> int:
        x, weight = node.inputs[:2]
        if weight.const is None:
            return self.of(weight) if self.of(x) == BOUNDED else RAW  # Attention's weighted mean.
        if not is_learned_layer(node) or _is_offset(node.input(2)):
            return RAW
        if self.of(x) in (BOUNDED, CENTRED):
            return CENTRED
        width = weight.const.shape[-1] if node.op == "MatMul" else output_channels(node)
        return width if width is not None and width > BOUNDED else RAW

    def _joined(self, node: Node) -> int:
        constants = [value for value in node.inputs if value.const is not None]
        found = {self.of(value) for value in node.inputs if value.const is None}
        is_product = node.op in ("Mul", "Div")
        if node.op == "Div" and node.inputs[1].const is None:
            return RAW
        if is_product and not all(_is_moderate(value.const, node.op == "Div") for value in constants):
            return RAW
        # `1 + erf(x)` is as bounded as before, but a centred value would lose its centre.
        if not is_product and any(map(_is_offset, constants)):
            is_small = all(_is_moderate(value.const, False) for value in constants)
            return BOUNDED if is_small and found <= {BOUNDED, CENTRED} else RAW
        widths = found - {BOUNDED, CENTRED}
        if widths:
            return widths.pop() if len(widths) == 1 else RAW
        return CENTRED if CENTRED in found and (is_product or BOUNDED not in found) else BOUNDED


def _is_moderate(factor: Tensor | None, is_divisor: bool) -> bool:
    if factor is None or factor.dtype not in dtypes.FLOATS:
        return False
    return bool(factor.summary.min >= 1 / _MAX_CONSTANT if is_divisor else factor.max_abs <= _MAX_CONSTANT)


def _is_offset(addend: Value | None) -> bool:
    """Tell whether adding it may move all elements away from zero together."""
    if addend is None:
        return False
    if addend.const is None or addend.dtype not in dtypes.FLOATS or not addend.const.all_finite:
        return True
    low, high = addend.const.summary
    return bool(np.abs(low + high) / 2 > _MAX_MEAN * (high - low) / 2 and addend.const.max_abs > 0.5)


def has_small_mean(context: Context, x: Value, axes: Iterable[int]) -> bool:
    """Tell whether the mean along these axes is small beside the spread."""
    origin, shape = context.state(Origins).of(x), x.shape
    return origin == CENTRED or (origin > BOUNDED and bool(shape and any(shape[a] == origin for a in axes)))
