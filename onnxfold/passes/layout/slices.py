"""Slices and Gathers that follow each other, or a Concat."""

from __future__ import annotations

import numpy as np

from onnxfold.infer.shapes_indexing import Cut, cut_span, reaches_the_end
from onnxfold.ir import Dim, Node, Value
from onnxfold.ir.dim import MAX_SIZE
from onnxfold.ir.dim_bounds import at_least
from onnxfold.ops.accessors import axis_of
from onnxfold.ops.traits import RESHAPES
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.definitions import MERGE, SPLITS
from onnxfold.passes.layout.neighbours import holds_sizes
from onnxfold.passes.layout.pieces import (
    Piece,
    cuts_of,
    drops_axis,
    extents,
    piece_of,
    pieces_of_split,
    stage_piece,
)
from onnxfold.rewrite import END, Builder, Outcome
from onnxfold.tuples import NamedTuple

# Each reader of a Concat looks at each operand.
_MAX_PAIRS = 10_000


class _Range(NamedTuple):
    start: int
    end: int
    step: int


def _constant_ranges(node: Node) -> dict[int, _Range] | None:
    cuts = cuts_of(node)
    if cuts is None:
        return None
    ranges = {}
    for axis, start, end, step in cuts:
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(step, int)) or step == 0:
            return None
        ranges[axis] = _Range(start, end, step)
    return ranges


@MERGE.rule("Slice", keeps_bits=True)
def merge_slices(node: Node, build: Builder) -> Outcome:
    """A Slice of a Slice becomes one."""
    first = node.inputs[0].sole_producer("Slice")
    if first is None or holds_sizes(node.output):
        return None
    ranges, following = _constant_ranges(first), _constant_ranges(node)
    if ranges is None or following is None:
        return None
    x = first.inputs[0]
    for axis, second in following.items():
        merged = _composed(ranges[axis], second, (x.shape or ())[axis]) if axis in ranges else second
        if merged is None:
            return None
        ranges[axis] = merged
    if not ranges:
        return x
    axes = sorted(ranges)
    starts, ends, steps = zip(*[ranges[axis] for axis in axes], strict=True)
    return build.slice(x, starts, ends, axes, steps)


def _composed(first: _Range, second: _Range, size: Dim) -> _Range | None:
    step = first.step * second.step
    if abs(step) >= MAX_SIZE:
        return None
    if isinstance(size, int):
        outer = cut_span(Cut(0, *first), size)
        inner = None if outer is None else cut_span(Cut(0, *second), outer[1])
        if outer is None or inner is None:
            return None
        start, count = outer[0] + inner[0] * first.step, inner[1]
        assert isinstance(start, int) and isinstance(count, int)
        end = start + (count - 1) * step + (1 if step > 0 else -1)
        return _Range(start, end if end >= 0 else -size - 1, step) if count else _Range(0, 0, 1)
    # At an unknown size, a start from the back would be clamped before the second Slice counts from it.
    if min(first.step, second.step) < 0 or min(first.start, second.start) < 0:
        return None
    start = min(first.start + second.start * first.step, END)
    if reaches_the_end(second.end):
        return _Range(start, first.end, step)
    if second.end >= 0:
        return (
            _Range(start, min(first.end, first.start + second.end * first.step), step)
            if first.end >= 0
            else None
        )
    if first.step != 1 or (first.end >= 0 and not reaches_the_end(first.end)):
        return None
    return _Range(start, max(min(first.end, 0) + second.end, -END), step)


@MERGE.rule("Slice", "Gather", "Split", keeps_bits=True)
def cut_from_concat_operand(node: Node, build: Builder) -> Outcome:
    """What is cut out of a Concat is taken from the operands that hold it."""
    concat = node.inputs[0].made_by("Concat")
    if concat is None or holds_sizes(concat.output) or (axis := axis_of(concat)) is None:
        return None
    is_small = len(concat.inputs) * len(concat.output.uses) <= _MAX_PAIRS
    spans = extents(concat.inputs, axis) if is_small else None
    if spans is None:
        return None
    if node.op == "Split":
        operands = dict(zip(spans, concat.inputs, strict=True))
        pieces = pieces_of_split(node) or []
        used = {value: piece[2:] for value, piece in zip(node.outputs, pieces, strict=False) if value.uses}
        if not pieces or pieces[0].axis != axis or not all(span in operands for span in used.values()):
            return None
        return {value: operands[span] for value, span in used.items()}
    piece = piece_of(node)
    if piece is None or piece.axis != axis:
        return None
    for operand, (start, stop) in zip(concat.inputs, spans, strict=True):
        if at_least(piece.start, start) and at_least(stop, piece.stop):
            inner = Piece(operand, axis, piece.start - start, piece.stop - start)
            return _element(node, inner, build) if drops_axis(node) else stage_piece(inner, build)
    starts, stops = [span[0] for span in spans], [span[1] for span in spans]
    if (
        len(concat.output.uses) > 1
        or drops_axis(node)
        or piece.start not in starts
        or piece.stop not in stops
    ):
        return None
    run = concat.inputs[starts.index(piece.start) : stops.index(piece.stop) + 1]
    return build.concat(run, axis) if run and concat.graph is node.graph else None


def _element(gather: Node, piece: Piece, build: Builder) -> Value | None:
    if (piece.source.shape or ())[piece.axis] == 1:
        return build.squeeze(piece.source, [piece.axis])
    return (
        build.like(gather, piece.source, build.const(piece.start)) if isinstance(piece.start, int) else None
    )


@SPLITS.rule(*sorted(RESHAPES), keeps_bits=True)
def fold_reshape_into_gather(node: Node, build: Builder) -> Outcome:
    """A change of shape that touches only the axis just cut or gathered goes into a Gather's indices."""
    cut = node.inputs[0].sole_producer("Gather", "Slice")
    wanted = node.output.shape
    if cut is None or wanted is None or holds_sizes(node.output) or (source := cut.inputs[0].shape) is None:
        return None
    if cut.op == "Gather":
        axis, indices = axis_of(cut), cut.inputs[1].ints
    elif (piece := piece_of(cut)) is not None and piece.stop - piece.start == 1:
        # Opsets before 11 have no indices from the back.
        index = piece.start if isinstance(piece.start, int) else piece.start - source[piece.axis]
        axis, indices = (
            piece.axis,
            [index] if isinstance(index, int) and (index >= 0 or build.opset >= 11) else None,
        )
    else:
        return None
    if axis is None or not indices or is_quantized(cut):
        return None
    end = len(wanted) - (len(source) - axis - 1)
    sizes = [size for size in wanted[axis:end] if isinstance(size, int)]
    if (
        end < axis
        or wanted != (*source[:axis], *sizes, *source[axis + 1 :])
        or np.prod(sizes) != len(indices)
    ):
        return None
    if sizes and not (cut.op == "Gather" and cut.inputs[1].rank) and build.target.avoids("gather-list"):
        return None
    return build.op("Gather", cut.inputs[0], np.array(indices, np.int64).reshape(sizes), axis=axis)
