"""Fold Pad into what follows it."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.accessors import pad_amounts, pad_fill, permutation
from onnxfold.ops.traits import UNARY
from onnxfold.passes.algebra.definitions import PADS
from onnxfold.passes.common.ranges import NUMBERS, range_of
from onnxfold.rewrite import Builder, Outcome

_WINDOWED = ("Conv", "AveragePool", "MaxPool")
_MAX_READERS = 16
_MAX_STEPS_BACK = 6


class Padding(NamedTuple):
    """Constant padding of `x`: all amounts before each axis, then all after. None is negative."""

    x: Value
    amounts: list[int]
    fill: float


def read_padding(value: Value) -> Padding | None:
    pad = value.made_by("Pad")
    if pad is None or value.dtype not in NUMBERS:
        return None
    amounts, fill = pad_amounts(pad), pad_fill(pad)
    return None if not amounts or min(amounts) < 0 or fill is None else Padding(pad.inputs[0], amounts, fill)


@PADS.rule("Pad", exact=True)
def merge_pads(node: Node, build: Builder) -> Outcome:
    """Two Pads with the same constant become one."""
    if node.inputs[0].sole_producer("Pad") is None:
        return None
    inner, outer = read_padding(node.inputs[0]), read_padding(node.output)
    if inner is None or outer is None or inner.fill != outer.fill:
        return None
    amounts = [a + b for a, b in zip(inner.amounts, outer.amounts, strict=True)]
    return build.pad(inner.x, amounts, like=node)


@PADS.rule("Pad", exact=True)
def fold_pad_into_windows(node: Node, build: Builder) -> Outcome:
    """Conv and AveragePool take over zero padding, and MaxPool padding that can never win."""
    padded = node.output
    padding = read_padding(padded)
    if padding is None:
        return None
    if (transpose := padded.sole_user("Transpose")) is not None:
        if (perm := permutation(transpose)) is None:
            return None
        amounts = [padding.amounts[axis + half] for half in (0, len(perm)) for axis in perm]
        padded, padding = transpose.output, Padding(build.transpose(padding.x, perm), amounts, padding.fill)
    if len(padded.uses) > _MAX_READERS:
        return None
    replacements = {}
    for reader, index in padded.uses:
        if reader.op not in _WINDOWED or index or reader.frozen or reader.graph is not node.graph:
            return None
        if (merged := _with_padding(reader, padding, build)) is None:
            return None
        replacements[reader.output] = merged
    return replacements


def _with_padding(node: Node, padding: Padding, build: Builder) -> Value | None:
    rank = len(padding.amounts) // 2
    before, after = padding.amounts[:rank], padding.amounts[rank:]
    if any(before[:2] + after[:2]) or node.attr("auto_pad") not in ("NOTSET", "VALID"):
        return None
    own = node.attr("pads") or [0] * (2 * rank - 4)
    if any(own) and node.attr("auto_pad") == "VALID":
        return None
    pads = [a + b for a, b in zip(own, before[2:] + after[2:], strict=True)]
    changes = {"pads": pads, "auto_pad": None}
    if node.op == "Conv":
        return build.like(node, padding.x, *node.inputs[1:], **changes) if padding.fill == 0 else None
    if not _pool_can_pad(node, pads) or padding.x.dtype not in dtypes.FLOATS:
        return None
    # A pool fails on an empty image, which the Pad would have filled.
    if not _has_pixels(padding.x):
        return None
    if node.op == "MaxPool":
        never_wins = padding.fill == -math.inf or padding.fill <= range_of(padding.x).low
        return build.like(node, padding.x, **changes) if never_wins else None
    if padding.fill != 0 or (any(own) and not node.attr("count_include_pad")):
        return None
    return build.like(node, padding.x, count_include_pad=1, **changes)


def _pool_can_pad(pool: Node, pads: list[int]) -> bool:
    """Every window must hold an element, and `ceil_mode` drops a window that starts in the padding."""
    if pool.attr("ceil_mode") or pool.used_output(1) or any(d != 1 for d in pool.attr("dilations", ())):
        return False
    return all(amount < size for amount, size in zip(pads, 2 * pool.attr("kernel_shape"), strict=True))


def _has_pixels(image: Value) -> bool:
    """Tell whether no spatial axis can be empty. A Conv fails rather than give one; a pool does not."""
    for _ in range(_MAX_STEPS_BACK):
        if image.made_by("Conv") or (image.shape is not None and all(map(is_nonzero, image.shape[2:]))):
            return True
        node = image.made_by("BatchNormalization", "Concat", *UNARY)
        if node is None or (node.op == "Concat" and node.attr("axis") != 1):
            break
        image = node.inputs[0]
    return False
