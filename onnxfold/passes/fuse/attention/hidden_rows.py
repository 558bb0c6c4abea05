"""Keep what a Softmax gives for a row that the mask hides throughout, where Attention would give zeros."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Value, dtypes
from onnxfold.ops.traits import COPYING
from onnxfold.passes.common.matching import with_constant
from onnxfold.passes.common.ranges import range_of
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.fuse.attention.masks import inspected, limits_of
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.rewrite import Builder

_MAX_DEPTH = 8
_FLAG_FACTOR = -1e4  # On regular inputs, this or less multiplies flags, as in `(1 - mask) * -10000`.
_COPYING_OR_ZERO = COPYING | {"Trilu"}


def keeping_hidden_rows(build: Builder, mask: Value, zeroes_nan: bool, sizes: Sizes) -> Value:
    """Stage a mask with which a row of -inf gives NaN, unless `zeroes_nan`, and any other row its Softmax."""
    if mask.rank == 0:
        mask = build.unsqueeze(mask, [0])
    if mask.dtype == dtypes.FLOAT16:
        # Beside a row of -10000, float16 would lose the scores. A Softmax ignores the shift.
        highest = build.reduce("ReduceMax", mask, [-1])
        if zeroes_nan:
            highest = build.op("Max", highest, build.const(limits_of(mask.dtype).min, mask.dtype))
        return build.op("Sub", mask, highest)
    raised = _above_lowest(build, mask, sizes)
    if zeroes_nan or not _may_hide_a_row(mask, sizes):
        return raised
    highest = build.reduce("ReduceMax", raised, [-1])
    return build.op("Add", raised, build.op("Sub", highest, highest))  # Adds NaN to those rows, and else 0.


def _lowest_entry(mask: Value, sizes: Sizes, depth: int = _MAX_DEPTH) -> float:
    """Return a number that no entry is below."""
    if mask.const is not None:
        return float(mask.const.summary.min)
    if fill := mask.made_by("ConstantOfShape"):
        return float(fill.attr("value").summary.min) if fill.attr("value") else 0.0
    node = mask.made_by("Where", "Add", "Mul", *_COPYING_OR_ZERO)
    if node is None or not depth:
        return -math.inf
    if node.op == "Mul":
        x, constant = with_constant(node) or (mask, mask)
        factor = constant.scalar or 0
        if factor > 0:
            return _lowest_entry(x, sizes, depth - 1) * float(factor)
        is_flag = (sizes.regular and factor <= _FLAG_FACTOR) or (factor < 0 and range_of(x).high <= 1)
        return float(factor) if is_flag else -math.inf
    operands = node.inputs[:1] if node.op in _COPYING_OR_ZERO else node.inputs[-2:]
    lows = [_lowest_entry(operand, sizes, depth - 1) for operand in operands]
    lowest = sum(lows) if node.op == "Add" else min(*lows, 0.0)
    return -math.inf if lowest < float(limits_of(dtypes.FLOAT).min) else lowest


def _may_hide_a_row(mask: Value, sizes: Sizes) -> bool:
    """Tell whether a whole row may be -inf, as the sum of two lowest floats is too."""
    if (entries := inspected(mask)) is not None:
        return bool((entries == -np.inf).all(axis=-1).any())
    return not _lowest_entry(mask, sizes) >= float(limits_of(dtypes.FLOAT).min)


def _above_lowest(build: Builder, mask: Value, sizes: Sizes) -> Value:
    """Move the lowest float up by one step, and keep the order of all entries, -inf included."""
    limits = limits_of(mask.dtype)
    if not build.target.has_quirk("attention-lowest-row") or _lowest_entry(mask, sizes) > float(limits.min):
        return mask
    shrink = 1 - float(limits.epsneg)
    if mask.const is not None and can_rewrite(mask):
        return build.derive(lambda array: np.where(array == limits.min, array * shrink, array), mask)
    node = mask.made_by("Where", "Mul")
    if node and node.op == "Where" and all(branch.scalar is not None for branch in node.inputs[1:]):
        return build.like(node, node.inputs[0], *[_above_lowest(build, v, sizes) for v in node.inputs[1:]])
    x, factor = (node and node.op == "Mul" and with_constant(node)) or (mask, None)
    if factor is not None and factor.scalar == limits.min:
        return build.op("Mul", x, _above_lowest(build, factor, sizes))
    return build.op("Mul", mask, build.const(shrink, mask.dtype))
