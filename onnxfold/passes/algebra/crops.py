"""A Slice that drops what a Conv computed from padding asks for less padding."""

from __future__ import annotations

from onnxfold.infer.shapes_indexing import Cut, reaches_the_end
from onnxfold.ir import Dim, Node, Value
from onnxfold.ir.dim_bounds import at_least
from onnxfold.ops.accessors import from_front, pad_amounts, window_of
from onnxfold.passes.algebra.definitions import PADS
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.pieces import listed_cuts
from onnxfold.rewrite import Builder, Outcome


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
