"""Turn attention's masking steps into the one additive mask that the operator takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxfold.ir import Array, Dim, Shape, Value, dtypes
from onnxfold.ir.dim import Poly
from onnxfold.passes.common.matching import with_constant
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.fuse.formula import scalar_beside
from onnxfold.passes.fuse.scores import Masking
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.passes.fuse.views import REORDERING, advance, whole
from onnxfold.rewrite import Builder

_ABSORBING = -1e30  # Adding a float32 score to this or less changes nothing.
_HIDING = -1e9  # A score that is replaced with this or less gets no weight beside a real one.
_MAX_DEPTH = 8
_MAX_INSPECTED = 1 << 22


class UnfitMaskError(Exception):
    """The masking steps are not one mask that the operator can take."""


def _limits(dtype: int) -> Any:
    return np.finfo(dtypes.to_numpy(dtype))


def additive_mask(
    build: Builder, steps: Sequence[Masking], shape: Shape, dtype: int, sizes: Sizes
) -> Value | None:
    """Stage what the steps make of scores that are 0, for `[batch, heads, queries, keys]`."""
    mask = None
    for step in steps:
        node, scores = step.node, step.scores
        if node.output.dtype != dtype:
            raise UnfitMaskError
        other = node.inputs[-2] if node.inputs[-1] is scores else node.inputs[-1]
        if node.op == "Add":
            bias = _aligned(build, other, scores, shape, sizes)
            mask = bias if mask is None else build.op("Add", mask, bias)
        elif node.op == "Where":
            branches = [
                mask or build.const(0, dtype),
                build.const(_filling(other, scores, len(steps)), dtype),
            ]
            condition = _aligned(build, node.inputs[0], scores, shape, sizes)
            mask = build.op("Where", condition, *(branches if node.inputs[1] is scores else branches[::-1]))
        else:
            mask = build.op("Mul", mask, build.const(step.factor, dtype))
    return mask


def _filling(value: Value, scores: Value, steps: int) -> float:
    """Return a number that, added to a score, has the effect of putting `value` in its place."""
    number = scalar_beside(value, scores)
    if number is None or not number <= (_HIDING if steps == 1 else _ABSORBING):
        raise UnfitMaskError
    return min(number, _ABSORBING)


def _unsliced(build: Builder, mask: Value, sizes: Sizes) -> Value:
    """Decoders cut the mask to each layer's keys, which on regular inputs takes all of it."""
    where = mask.made_by("Where")
    cut = (where.inputs[0] if where else mask).made_by("Slice")
    shape = None if cut is None else sizes.of(cut.inputs[0])
    if cut is None or shape is None or advance(whole(shape), cut.output, sizes) != whole(shape):
        return mask
    return build.like(where, cut.inputs[0], *where.inputs[1:]) if where else cut.inputs[0]


def _aligned(build: Builder, operand: Value, scores: Value, shape: Shape, sizes: Sizes) -> Value:
    """Return an operand of the scores so that it broadcasts into the 4-D shape, without enlarging it."""
    operand = _unsliced(build, operand, sizes)
    own, theirs = sizes.of(operand), sizes.of(scores)
    if own is None or theirs is None:
        raise UnfitMaskError
    if len(own) == len(theirs) == 3 and own[0] != 1:  # Batch and heads share an axis.
        if shape[1] == 1:
            operand = build.unsqueeze(operand, [1])
        elif own[0] == theirs[0] and isinstance(shape[1], int):
            rows = build.op("Shape", operand, start=1)
            operand = build.reshape(operand, build.concat([build.const([-1, shape[1]]), rows], 0))
        else:
            raise UnfitMaskError
        own = (shape[0] if shape[1] != 1 else own[0], shape[1], *own[1:])
    elif len(theirs) == 4 and theirs[1] != shape[1]:
        raise UnfitMaskError
    for size, wanted in zip(own[::-1], shape[::-1], strict=False):
        # A dynamic size could be 1 at run time, and so be enlarged; the operator would refuse that.
        if size not in (1, wanted) and not (sizes.assume and isinstance(wanted, Poly)):
            raise UnfitMaskError
    return operand


def lowest_entry(mask: Value, depth: int = _MAX_DEPTH) -> float | None:
    """Return a number that no entry is below; None if the entries are not built from constants."""
    if mask.const is not None:
        return float(mask.const.summary.min)
    node = mask.made_by("Where", "Add", "Expand", "Slice", "Gather", "Tile", "Trilu", *REORDERING)
    if node is None or not depth:
        fill = mask.made_by("ConstantOfShape")
        return float(fill.attr("value").summary.min) if fill and fill.attr("value") else None
    operands = node.inputs[-2:] if node.op in ("Where", "Add") else node.inputs[:1]
    lows = [lowest_entry(operand, depth - 1) for operand in operands]
    known = [low for low in lows if low is not None]
    if len(known) < len(lows):
        return -math.inf if -math.inf in known else None
    return sum(known) if node.op == "Add" else min(*known, 0.0)


def may_hide_a_row(mask: Value, sizes: Sizes) -> bool:
    """Tell whether a whole row may be -inf. On regular inputs, a mask of unknown entries is trusted."""
    if mask.const is not None and 0 < mask.const.size <= _MAX_INSPECTED:
        return bool((np.atleast_1d(mask.const.numpy()) == -np.inf).all(axis=-1).any())
    lowest = lowest_entry(mask)
    return not sizes.assume if lowest is None else lowest == -math.inf


def is_causal(mask: Value, shape: Shape, sizes: Sizes) -> bool:
    """Tell whether the mask hides from each query just the keys that come after it."""
    own, hidden = sizes.of(mask), max(_ABSORBING, float(_limits(mask.dtype).min))
    if own is None or own[-2:] != shape[-2:] or shape[-1] != shape[-2]:
        return False
    while (node := mask.made_by("Unsqueeze", "Expand", "Reshape")) and (sizes.of(node.inputs[0]) or ())[
        -2:
    ] == own[-2:]:
        mask = node.inputs[0]
    if (where := mask.made_by("Where")) is not None:
        condition, shown, other = (_inspected(value) for value in where.inputs)
        entries = (
            None if condition is None or shown is None or other is None else np.where(condition, shown, other)
        )
    else:
        entries = _inspected(mask)
    if entries is not None and entries.shape[-2:] == own[-2:]:
        return bool(np.where(np.tri(entries.shape[-1]) > 0, entries == 0, entries <= hidden).all())
    triangle = mask.made_by("Trilu")
    if (
        triangle is None
        or not triangle.attr("upper")
        or len(triangle.inputs) < 2
        or triangle.inputs[1].scalar != 1
    ):
        return False
    fill = triangle.inputs[0].made_by("ConstantOfShape", "Expand")
    tensor = None if fill is None else fill.attr("value") if fill.op != "Expand" else fill.inputs[0].const
    return tensor is not None and tensor.summary.max <= hidden


def _inspected(value: Value) -> Array | None:
    return value.array if value.const is not None and value.const.size <= _MAX_INSPECTED else None


def above_lowest(build: Builder, mask: Value) -> Value:
    """Move the lowest float up by one step, and keep the order of all entries, -inf included.

    onnxruntime gives zeros for a row of the lowest float, where a Softmax weights all keys alike.
    """
    limits, lowest = _limits(mask.dtype), lowest_entry(mask)
    if lowest is not None and lowest > float(limits.min):
        return mask
    shrink = 1 - float(limits.epsneg)
    if mask.const is not None and can_rewrite(mask):
        return build.derive(lambda array: np.where(array == limits.min, array * shrink, array), mask)
    node = mask.made_by("Where", "Mul")
    if node and node.op == "Where" and all(branch.scalar is not None for branch in node.inputs[1:]):
        return build.like(node, node.inputs[0], *[above_lowest(build, branch) for branch in node.inputs[1:]])
    x, factor = (node and node.op == "Mul" and with_constant(node)) or (mask, None)
    if factor is not None and factor.scalar == limits.min:
        return build.op("Mul", x, above_lowest(build, factor))
    return build.op("Mul", mask, build.const(shrink, mask.dtype))


def at_full_size(
    build: Builder, mask: Value, wanted: Sequence[Dim], lengths: Sequence[Callable[[], Value]], sizes: Sizes
) -> Value:
    """Stage the mask with an entry for each query and key, since onnxruntime does not broadcast those."""
    own = sizes.of(mask)
    if own is None:
        raise UnfitMaskError
    parts = [
        build.const([1]) if size == want else build.const([want]) if isinstance(want, int) else length()
        for size, want, length in zip((1, 1, *own)[-2:], wanted, lengths, strict=True)
    ]
    if len(own) == 3:  # Runtimes disagree on whether the first of three axes is the batch or the heads.
        mask = build.unsqueeze(mask, [0])
    return mask if own[-2:] == tuple(wanted) else build.op("Expand", mask, build.concat(parts, 0))
