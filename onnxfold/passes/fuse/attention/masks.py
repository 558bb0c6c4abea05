"""Turn attention's masking steps into one additive mask, keeping what Softmax gives for a hidden row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxfold.ir import Array, Dim, Shape, Value, dtypes
from onnxfold.ops.traits import COPYING
from onnxfold.passes.common.matching import with_constant
from onnxfold.passes.common.ranges import range_of
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.fuse.attention.scores import Masking
from onnxfold.passes.fuse.formula import scalar_beside
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.passes.fuse.views import advance, whole
from onnxfold.rewrite import Builder

_ABSORBING = -1e30  # Adding a float32 score to this or less changes nothing.
_HIDING = -1e9  # A score that is replaced with this or less gets no weight beside a real one.
_MAX_INSPECTED = 1 << 22
_MAX_DEPTH = 8
_FLAG_FACTOR = -1e4  # On regular inputs, this or less multiplies flags, as in `(1 - mask) * -10000`.
_COPYING_OR_ZERO = COPYING | {"Trilu"}


class UnfitMaskError(Exception):
    """The masking steps are not one mask that the operator can take."""


def limits_of(dtype: int) -> Any:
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
    """Decoders cut the mask to each layer's keys, which may provably take all of it."""
    where = mask.made_by("Where")
    cut = (where.inputs[0] if where else mask).made_by("Slice")
    shape = None if cut is None else sizes.of(cut.inputs[0])
    if cut is None or shape is None or advance(whole(shape), cut.output, sizes) != whole(shape):
        return mask
    return build.like(where, cut.inputs[0], *where.inputs[1:]) if where else cut.inputs[0]


def _aligned(build: Builder, operand: Value, scores: Value, shape: Shape, sizes: Sizes) -> Value:
    """Return an operand of the scores so that it broadcasts into the 4-D shape."""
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
        if size not in (1, wanted) and (isinstance(size, int) or isinstance(wanted, int)):
            raise UnfitMaskError
    return operand


def is_causal(mask: Value, shape: Shape, sizes: Sizes) -> bool:
    """Tell whether the mask hides from each query just the keys that come after it."""
    own, hidden = sizes.of(mask), max(_ABSORBING, float(limits_of(mask.dtype).min))
    if own is None or own[-2:] != shape[-2:] or shape[-1] != shape[-2]:
        return False
    while (node := mask.made_by("Unsqueeze", "Expand", "Reshape")) and (sizes.of(node.inputs[0]) or ())[
        -2:
    ] == own[-2:]:
        mask = node.inputs[0]
    if (where := mask.made_by("Where")) is not None:
        condition, shown, other = (inspected(value) for value in where.inputs)
        entries = (
            None if condition is None or shown is None or other is None else np.where(condition, shown, other)
        )
    else:
        entries = inspected(mask)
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


def inspected(value: Value) -> Array | None:
    """Return a constant's entries, unless they are too many to load."""
    return value.array if value.const is not None and value.const.size <= _MAX_INSPECTED else None


def at_full_size(
    build: Builder, mask: Value, wanted: Sequence[Dim], lengths: Sequence[Callable[[], Value]], sizes: Sizes
) -> Value:
    """Stage the mask with an entry for each query and key, where the runtime needs that."""
    own = sizes.of(mask)
    if own is None:
        raise UnfitMaskError
    parts = [
        build.const([1]) if size == want else build.const([want]) if isinstance(want, int) else length()
        for size, want, length in zip((1, 1, *own)[-2:], wanted, lengths, strict=True)
    ]
    if len(own) == 3:  # Runtimes disagree on whether the first of three axes is the batch or the heads.
        mask = build.unsqueeze(mask, [0])
    fits = own[-2:] == tuple(wanted) or not build.target.has_quirk("attention-mask-broadcast")
    return mask if fits else build.op("Expand", mask, build.concat(parts, 0))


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
    raised = _above_lowest(build, _above_huge(build, mask), sizes)
    if zeroes_nan or not _may_hide_a_row(mask, sizes):
        return raised
    highest = build.reduce("ReduceMax", raised, [-1])
    return build.op("Add", raised, build.op("Sub", highest, highest))  # Adds NaN to those rows, and else 0.


def huge(dtype: int) -> float:
    """Return a number safely above those that a kernel with the quirk attention-huge-mask takes for -inf."""
    return max(_ABSORBING / 2, float(limits_of(dtype).min))


def _two_values(mask: Value) -> list[float] | None:
    """Return the entries of a mask that a Where makes from two numbers."""
    where = mask.made_by("Where")
    values: list[Any] = [branch.scalar for branch in where.inputs[1:]] if where else [None]
    return None if any(value is None for value in values) else [float(value) for value in values]


def _above_huge(build: Builder, mask: Value) -> Value:
    """A tenth of the kernel's limit still absorbs every score, so it can stand for one huge number."""
    values, where = _two_values(mask), mask.producer
    if values is None or where is None or not build.target.has_quirk("attention-huge-mask"):
        return mask
    if not (-math.inf < min(values) <= _ABSORBING and max(values) > _HIDING):
        return mask
    numbers = (build.const(max(value, _ABSORBING / 10), mask.dtype) for value in values)
    return build.like(where, where.inputs[0], *numbers)


def has_no_huge_row(mask: Value) -> bool:
    """Tell whether each row provably has an entry above `huge`, or else only -inf."""
    limit = huge(mask.dtype)
    while spread := mask.made_by("Expand", "Unsqueeze"):
        if spread.op == "Unsqueeze" and (mask.shape or ())[-1:] != (spread.inputs[0].shape or ())[-1:]:
            break
        mask = spread.inputs[0]
    if (entries := inspected(mask)) is not None:
        highest = np.atleast_1d(entries).max(axis=-1, initial=-np.inf)
        return bool(((highest > limit) | (highest == -np.inf)).all())
    if (values := _two_values(mask)) is not None:
        return all(value > limit or value == -math.inf for value in values)
    return _lowest_entry(mask, Sizes(assume=False)) > limit


def may_be_infinite(mask: Value) -> bool:
    return not _lowest_entry(mask, Sizes(assume=False)) > -math.inf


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
