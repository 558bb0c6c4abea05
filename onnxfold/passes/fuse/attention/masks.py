"""Turn attention's masking steps into the one additive mask that the operator takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxfold.ir import Array, Dim, Shape, Value, dtypes
from onnxfold.passes.fuse.attention.scores import Masking
from onnxfold.passes.fuse.formula import scalar_beside
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.passes.fuse.views import advance, whole
from onnxfold.rewrite import Builder

_ABSORBING = -1e30  # Adding a float32 score to this or less changes nothing.
_HIDING = -1e9  # A score that is replaced with this or less gets no weight beside a real one.
_MAX_INSPECTED = 1 << 22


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
