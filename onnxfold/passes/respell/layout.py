"""Respell what only moves data."""

from __future__ import annotations

import numpy as np

from onnxfold.infer.shapes_indexing import cut_span
from onnxfold.ir import Node, dtypes
from onnxfold.ops.accessors import from_front, given_axes, pad_amounts
from onnxfold.passes.layout.pieces import cuts_of
from onnxfold.passes.respell.definitions import respells
from onnxfold.rewrite import END, Builder, Outcome

_MAX_INDICES = 2**16


@respells("unsqueeze-axes")
def unsqueeze_in_steps(node: Node, build: Builder) -> Outcome:
    """An Unsqueeze of several axes becomes a Reshape, or one Unsqueeze for each."""
    x, axes = node.inputs[0], from_front(given_axes(node), node.output.rank)
    if not axes:
        return None
    if (whole := build.unsqueeze(x, axes)).made_by("Reshape"):
        return whole
    for axis in sorted(axes):
        x = build.unsqueeze(x, [axis])
    return x


@respells("shape-of-some-axes")
def slice_whole_shape(node: Node, build: Builder) -> Outcome:
    """A Shape with `start` or `end` becomes a Slice of the whole shape."""
    return build.slice(build.op("Shape", node.inputs[0]), [node.attr("start")], [node.attr("end", END)], [0])


@respells("backward-slice")
def gather_backwards(node: Node, build: Builder) -> Outcome:
    """A Slice with a negative step, along an axis of known size, becomes a Gather."""
    x, cuts = node.inputs[0], cuts_of(node)
    if cuts is None or x.shape is None:
        return None
    for cut in cuts:
        axis, start, end, step = cut
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(step, int)):
            return None
        if step > 0:
            x = build.slice(x, [start], [end], [axis], [step])
            continue
        first, count = cut_span(cut, (x.shape or ())[axis]) or (None, None)
        if not (isinstance(first, int) and isinstance(count, int) and 0 < count <= _MAX_INDICES):
            return None
        x = build.op("Gather", x, first + step * np.arange(count, dtype=np.int64), axis=axis)
    return x


@respells("reflect-pad-rank")
def reflect_on_4d_view(node: Node, build: Builder) -> Outcome:
    """A reflecting Pad of fewer than four dims works on a view whose last axes are the padded ones."""
    x, amounts = node.inputs[0], pad_amounts(node)
    if amounts is None or x.rank is None:
        return None
    rank, added = x.rank, 4 - x.rank
    place = 0 if amounts[0] or amounts[rank] else 1  # A batch stays in front.
    axes = range(place, place + added)
    wide = [
        size
        for half in (amounts[:rank], amounts[rank:])
        for size in (*half[:place], *[0] * added, *half[place:])
    ]
    for axis in axes:
        x = build.unsqueeze(x, [axis])
    return build.squeeze(build.pad(x, wide, like=node), axes)


@respells("pad-defaults")
def spell_pad_defaults(node: Node, build: Builder) -> Outcome:
    """A Pad states its mode and its value."""
    x, mode = node.inputs[0], node.attr("mode")
    if node.version < 11:
        return build.like(node, x, mode=mode)
    if not x.dtype or x.dtype == dtypes.STRING:
        return None
    return build.like(
        node, x, node.inputs[1], node.input(2) or build.const(0, x.dtype), node.input(3), mode=mode
    )
