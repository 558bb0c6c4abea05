"""Fold Pad into what follows it, and a Slice that drops what a Conv computed from padding into that Conv."""

from __future__ import annotations

import math

from onnxfold.infer.shapes_indexing import Cut, listed_cuts, reaches_the_end
from onnxfold.ir import Dim, Node, Value, dtypes
from onnxfold.ir.dim_bounds import at_least, is_nonzero
from onnxfold.ops.accessors import from_front, pad_amounts, pad_fill, permutation, window_of
from onnxfold.ops.traits import UNARY
from onnxfold.passes.algebra.definitions import PADS
from onnxfold.passes.common.ranges import NUMBERS, range_of
from onnxfold.passes.common.users import is_quantized
from onnxfold.rewrite import Builder, Outcome
from onnxfold.tuples import NamedTuple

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


@PADS.rule("Slice", exact=True)
def fold_crop_into_padding(node: Node, build: Builder) -> Outcome:
    """Slicing off a Conv's edges, as causal convolutions do, reduces its padding or the Pad before it."""
    conv = node.inputs[0].sole_producer("Conv")
    if conv is None or is_quantized(conv):
        return None
    window, crops = window_of(conv), _crops(node)
    if window is None or crops is None or not window.sizes or len(crops) != 2 * len(window.sizes):
        return None
    less = [crop * stride for crop, stride in zip(crops, 2 * window.strides, strict=True)]
    own = [max(pad - amount, 0) for pad, amount in zip(window.pads, less, strict=True)]
    rest = [max(amount - pad, 0) for pad, amount in zip(window.pads, less, strict=True)]
    x = _with_less_padding(conv.inputs[0], rest, build) if any(rest) else conv.inputs[0]
    return None if x is None else build.like(conv, x, *conv.inputs[1:], pads=own, auto_pad=None)


def _crops(node: Node) -> list[int] | None:
    """Return how many positions go at the start of each spatial axis, and then at the end."""
    before, after = node.inputs[0].shape, node.output.shape
    if before is None or after is None or (listed := listed_cuts(node)) is None:
        return None
    cuts = {cut.axis: cut for cut in listed}
    ends = [_ends(cuts[axis], size) if axis in cuts else (0, 0) for axis, size in enumerate(before)]
    known = [pair for pair in ends if pair is not None]
    if len(known) < len(ends) or known[:2] != [(0, 0)] * 2:
        return None
    # A Slice may leave nothing, where a Conv would fail.
    if not all(at_least(size, sum(pair) + 1) for size, pair in zip(before, known, strict=True) if any(pair)):
        return None
    return [pair[side] for side in (0, 1) for pair in known[2:]]


def _ends(cut: Cut, size: Dim) -> tuple[int, int] | None:
    start, end = cut.start, cut.end
    if cut.step != 1 or not isinstance(start, int) or not isinstance(end, int) or start < 0:
        return None
    if end < 0 or reaches_the_end(end):
        return start, max(-end, 0)
    return (start, max(size - end, 0)) if isinstance(size, int) else None


def _with_less_padding(value: Value, less: list[int], build: Builder) -> Value | None:
    """Take amounts off the last axes of a Pad, which may come before the channel axis is added."""
    expand = value.sole_producer("Unsqueeze")
    if expand is not None:
        axes = from_front(expand.ints("axes", 1), value.rank)
        if not axes or max(axes) > 1:
            return None
    padded = value if expand is None else expand.inputs[0]
    pad = padded.sole_producer("Pad")
    amounts = None if pad is None or pad.input(3) else pad_amounts(pad)
    if pad is None or not amounts or min(amounts) < 0:
        return None
    spatial, leading = len(less) // 2, [0] * ((len(amounts) - len(less)) // 2)
    amounts = [
        a - b for a, b in zip(amounts, leading + less[:spatial] + leading + less[spatial:], strict=True)
    ]
    if min(amounts) < 0:
        return None
    result = build.pad(pad.inputs[0], amounts, like=pad)
    return result if expand is None else build.like(expand, result, *expand.inputs[1:])
