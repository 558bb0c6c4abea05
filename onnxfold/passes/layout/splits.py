"""Make one Split of several cuts, and take a Split apart where that is shorter."""

from __future__ import annotations

from collections.abc import Mapping

from onnxfold.infer.shapes_indexing import Cut, cut_span
from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ops.accessors import axis_of
from onnxfold.ops.traits import BROADCASTING, RESHAPES, UNARY
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.definitions import MERGE, SPLITS
from onnxfold.passes.layout.neighbours import MOVABLE, holds_sizes, same_work, siblings
from onnxfold.passes.layout.pieces import (
    cuts_of,
    drops_axis,
    joining_axis,
    piece_of,
    pieces_of_split,
    stage_piece,
    static_sizes,
)
from onnxfold.passes.layout.spelling import follow, measured_route, reshape_route
from onnxfold.rewrite import Builder, Outcome


@MERGE.rule("Split", keeps_bits=True)
def merge_splits(node: Node, build: Builder) -> Outcome:
    """Pieces that are split again along the same axis come from one Split."""
    axis = axis_of(node)
    if axis is None or holds_sizes(node.inputs[0]):
        return None
    leaves: list[Value] = []
    waiting = node.outputs[::-1]
    while waiting:
        value = waiting.pop()
        if value.shape is None:
            return None  # Perhaps not inferred yet, and then neither is the rest of a long chain.
        inner = value.sole_user("Split")
        if inner is not None and inner.inputs[0] is value and axis_of(inner) == axis:
            waiting += inner.outputs[::-1]
        else:
            leaves.append(value)
    sizes = None if leaves == node.outputs else static_sizes(leaves, axis)
    return None if sizes is None else dict(zip(leaves, build.split(node.inputs[0], sizes, axis), strict=True))


@SPLITS.rule("Slice", "Gather", keeps_bits=True)
def split_instead_of_cuts(node: Node, build: Builder) -> Outcome:
    """Slices and Gathers that take separate stretches of one axis become a Split."""
    x = node.inputs[0]
    if len(x.uses) < 2 or x.const is not None or holds_sizes(x) or x.dtype not in MOVABLE:
        return None
    if x.made_by("ConstantOfShape"):
        return None  # OpenCV 4 folds it, and then cannot split it.
    own = piece_of(node)
    if own is None or not isinstance(size := (x.shape or ())[own.axis], int):
        return None
    sizes: list[int] = []
    takers: dict[int, Node] = {}
    for start, stop, taker in sorted(_stretches(node, own.axis), key=lambda found: found[:2]):
        if (gap := start - sum(sizes)) >= 0:
            sizes += [gap] if gap else []
            takers[len(sizes)] = taker
            sizes.append(stop - start)
    # A Split also copies what nobody reads.
    if len(takers) < 2 or 2 * sum(sizes[index] for index in takers) < size:
        return None
    pieces = build.split(x, sizes + ([size - sum(sizes)] if sum(sizes) < size else []), own.axis)
    replacements = {}
    for index, taker in takers.items():
        route = (
            [] if taker.op not in RESHAPES else reshape_route(pieces[index].shape, taker.output.shape, taker)
        )
        if route is None:
            return None
        replacements[taker.output] = follow(route, pieces[index], build)
    return replacements


def _stretches(node: Node, axis: int) -> list[tuple[int, int, Node]]:
    """Return each sibling's start and stop, and the node whose result a piece of a Split would give."""
    found = []
    for cut in siblings(node, "Slice", "Gather"):
        piece = piece_of(cut)
        # A dropped axis would cost a Squeeze, unless the shape is changed anyway.
        taker = cut.output.sole_user(*RESHAPES) if drops_axis(cut) else cut
        if piece is None or taker is None or piece.axis != axis or is_quantized(cut):
            continue
        if taker is not cut and taker.inputs[0] is not cut.output:
            continue
        if isinstance(piece.start, int) and isinstance(piece.stop, int) and piece.start < piece.stop:
            found.append((piece.start, piece.stop, taker))
    return found


@SPLITS.rule("Slice", keeps_bits=True)
def split_after_common_cut(node: Node, build: Builder) -> Outcome:
    """Slices that tile one axis and agree on the others become one Slice and a Split."""
    x, slices = node.inputs[0], siblings(node, "Slice")
    if len(slices) < 2 or x.const is not None or holds_sizes(x) or any(map(is_quantized, slices)):
        return None
    # Two Slices become two nodes, which pays only if what follows them is then shared.
    if len(slices) == 2 and not _are_read_alike(*slices):
        return None
    cuts = {other.output: set(cuts_of(other) or ()) for other in slices}
    common = sorted(set.intersection(*cuts.values()), key=lambda cut: cut.axis)
    numbers = [number for cut in common for number in cut[1:] if isinstance(number, int)]
    if (
        not common
        or len(numbers) < 3 * len(common)
        or any(len(own) != len(common) + 1 for own in cuts.values())
    ):
        return None
    own = {value: found.difference(common).pop() for value, found in cuts.items()}
    axis = own[slices[0].output].axis
    tiles = _tiles(own, axis, (x.shape or ())[axis])
    if tiles is None:
        return None
    trimmed = build.slice(x, numbers[::3], numbers[1::3], [cut.axis for cut in common], numbers[2::3])
    return dict(zip(tiles, build.split(trimmed, list(tiles.values()), axis), strict=True))


def _tiles(cuts: Mapping[Value, Cut], axis: int, size: Dim) -> dict[Value, int] | None:
    """Return the values in order with their lengths, if their cuts cover the axis exactly once."""
    spans = {value: cut_span(cut, size) for value, cut in cuts.items() if (cut.axis, cut.step) == (axis, 1)}
    by_start = {span[0]: (value, span[1]) for value, span in spans.items() if span is not None}
    tiles: dict[Value, int] = {}
    position = 0
    while position in by_start:
        value, length = by_start.pop(position)
        if not isinstance(length, int):
            return None
        tiles[value] = length
        position += length
    return tiles if position == size and len(tiles) == len(cuts) else None


def _are_read_alike(first: Node, second: Node) -> bool:
    one, other = first.output.sole_user(*UNARY, *BROADCASTING), second.output.sole_user(*UNARY, *BROADCASTING)
    return bool(
        one and other and one is not other and same_work(one, other) and one.inputs[1:] == other.inputs[1:]
    )


@SPLITS.rule("Split", keeps_bits=True)
def slice_instead_of_split(node: Node, build: Builder) -> Outcome:
    """A Split of which one piece is read becomes a Slice, which copies no other."""
    used = [index for index, value in enumerate(node.outputs) if value.uses]
    if len(used) != 1 or holds_sizes(node.inputs[0]) or is_quantized(node):
        return None
    pieces = pieces_of_split(node)
    sliced = None if pieces is None else stage_piece(pieces[used[0]], build)
    return None if sliced is None else {node.outputs[used[0]]: sliced}


def _reshapes_of_pieces(split: Node) -> dict[Node, Shape] | None:
    """Return the change of shape that alone reads each piece, with its result's shape."""
    found = {}
    for value in split.outputs:
        reader = value.sole_user(*RESHAPES)
        if reader is None or reader.inputs[0] is not value or reader.output.shape is None:
            return None
        found[reader] = reader.output.shape
    return None if holds_sizes(split.inputs[0]) or any(map(is_quantized, [split, *found])) else found


@SPLITS.rule("Split", keeps_bits=True)
def reshape_before_split(node: Node, build: Builder) -> Outcome:
    """Pieces that are all reshaped alike, as into heads, are cut from one reshaped tensor."""
    x, axis, readers = node.inputs[0], axis_of(node), _reshapes_of_pieces(node)
    if readers is None or axis is None or x.shape is None or len(readers) < 2:
        return None
    shapes, results = list(readers.values()), [reader.output for reader in readers]
    along = joining_axis(shapes, x.shape[:axis])
    sizes = None if along is None else static_sizes(results, along)
    if along is None or sizes is None:
        return None
    wanted = (*shapes[0][:along], sum(sizes), *shapes[0][along + 1 :])
    route = reshape_route(x.shape, wanted)
    if route is None:
        first = min(readers, key=lambda reader: reader.order)
        route = measured_route(x.shape, wanted, first, len(readers) - 1, build)
    if route is None:
        return None
    return dict(zip(results, build.split(follow(route, x, build), sizes, along), strict=True))


@SPLITS.rule("Split", keeps_bits=True)
def gather_instead_of_unbinding(node: Node, build: Builder) -> Outcome:
    """A Split into single elements that all lose that axis becomes one Gather for each."""
    x, axis = node.inputs[0], axis_of(node)
    if x.shape is None or axis is None or x.shape[axis] != len(node.outputs) or axis == len(x.shape) - 1:
        return None
    readers, dropped = _reshapes_of_pieces(node), (*x.shape[:axis], *x.shape[axis + 1 :])
    if readers is None or any(shape != dropped for shape in readers.values()):
        return None
    if static_sizes(node.outputs, axis) != [1] * len(node.outputs):
        return None
    return {r.output: build.op("Gather", x, build.const(index), axis=axis) for index, r in enumerate(readers)}
