"""Concats of Concats, of nothing, of the pieces of one tensor, and of tensors that were treated alike."""

from __future__ import annotations

from itertools import islice

from onnxfold.ir import Node, Value
from onnxfold.ir.dim import product
from onnxfold.ops.accessors import axis_of
from onnxfold.ops.traits import RESHAPES, UNARY
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.definitions import MERGE, SPLITS
from onnxfold.passes.layout.neighbours import (
    MAX_INDICES,
    MAX_READERS,
    MOVABLE,
    holds_sizes,
    is_fused_at_load,
    same_work,
)
from onnxfold.passes.layout.pieces import (
    Piece,
    drops_axis,
    joining_axis,
    piece_of,
    pieces_of_split,
    stage_piece,
)
from onnxfold.passes.layout.spelling import follow, reshape_route
from onnxfold.rewrite import Builder, Outcome

# A Gather copies one block for each index, and is slower than a Slice when the blocks are short.
_SHORTEST_GATHERED_BLOCK = 16
# A longer Concat is not listed again at each step of a chain that appends to it, which would take n² time.
_MAX_RELISTED = 64


def _same_axis(first: Node, second: Node) -> bool:
    axis = axis_of(first)
    return first.attr("axis") == second.attr("axis") or (axis is not None and axis == axis_of(second))


@MERGE.rule("Concat", keeps_bits=True)
def flatten_concats(node: Node, build: Builder) -> Outcome:
    """Nested Concats along one axis become one, and empty operands go."""
    outer = node.output.sole_user("Concat")
    if holds_sizes(node.output) or (
        outer is not None and _same_axis(node, outer) and not _stays(outer, build)
    ):
        return None  # The outermost takes them all at once.
    axis, parts, waiting = axis_of(node), [], node.inputs[::-1]
    while waiting:
        value = waiting.pop()
        inner = value.sole_producer("Concat")
        if inner is not None and _same_axis(inner, node):
            if len(inner.inputs) > _MAX_RELISTED and _is_appended_to(node):
                return None
            waiting += inner.inputs[::-1]
        elif axis is None or value.shape is None or value.shape[axis : axis + 1] != (0,):
            parts.append(value)
    if parts == node.inputs or not parts:
        return None
    return parts[0] if len(parts) == 1 else build.like(node, *parts)


def _is_appended_to(concat: Node) -> bool:
    uses = islice(concat.output.uses, MAX_READERS)
    return any(reader.op == "Concat" and _same_axis(concat, reader) for reader, _ in uses)


def _stays(concat: Node, build: Builder) -> bool:
    return concat in build.context.kept or holds_sizes(concat.output)


def operand_pieces(concat: Node) -> list[Piece | None]:
    """Return, for each operand of a Concat, the piece that it is of a tensor along the same axis."""
    axis = axis_of(concat)
    known: dict[Value, Piece | None] = {}
    for value in concat.inputs:
        maker = None if value in known else value.made_by("Slice", "Gather", "Split")
        if maker is not None and len(maker.outputs) > len(concat.inputs) + MAX_READERS:
            continue  # Too few of its pieces are here to be worth listing them all.
        if maker is not None and maker.op == "Split":
            known.update(dict.fromkeys(maker.outputs))
            known.update(zip(maker.outputs, pieces_of_split(maker) or (), strict=False))
        elif maker is not None and not drops_axis(maker):
            known[value] = piece_of(maker)
    found = [known.get(value) for value in concat.inputs]
    return [piece if piece is not None and piece.axis == axis else None for piece in found]


@MERGE.rule("Concat", keeps_bits=True)
def rejoin_pieces(node: Node, build: Builder) -> Outcome:
    """Neighbouring pieces of a tensor that are joined again are that tensor, or one Slice of it."""
    if holds_sizes(node.output):
        return None
    pieces, parts, index = operand_pieces(node), [], 0
    while index < len(pieces):
        run, end = pieces[index], index + 1
        while run and end < len(pieces) and (piece := pieces[end]) and piece[:3] == (*run[:2], run.stop):
            run, end = run._replace(stop=piece.stop), end + 1
        values = node.inputs[index:end]
        joined = stage_piece(run, build) if run is not None and len(values) > 1 else None
        freed = sum(value.sole_producer("Slice", "Gather") is not None for value in values)
        freed += len(values) == len(pieces)
        parts += [joined] if run and joined and (joined is run.source or freed > 1) else values
        index = end
    if len(parts) == len(pieces):
        return None
    return parts[0] if len(parts) == 1 else build.like(node, *parts)


@SPLITS.rule("Concat", keeps_bits=True)
def gather_reordered_pieces(node: Node, build: Builder) -> Outcome:
    """Pieces of one tensor that are joined in another order, as by a roll, are one Gather."""
    if holds_sizes(node.output) or not (pieces := operand_pieces(node)) or (first := pieces[0]) is None:
        return None
    if build.target.avoids("gather-list"):
        return None
    inner = product((first.source.shape or ())[first.axis + 1 :])
    if (isinstance(inner, int) and inner < _SHORTEST_GATHERED_BLOCK) or is_quantized(node):
        return None
    indices: list[int] = []
    for piece in pieces:
        if piece is None or piece.source is not first.source:
            return None
        start, stop = piece.start, piece.stop
        if (
            not (isinstance(start, int) and isinstance(stop, int))
            or len(indices) + stop - start > MAX_INDICES
        ):
            return None
        indices += range(start, stop)
    makers = dict.fromkeys(value.producer for value in node.inputs if value.producer is not None)
    if any(reader is not node for maker in makers for value in maker.outputs for reader, _ in value.uses):
        return None
    if not indices or any(maker.graph is not node.graph for maker in makers):
        return None
    return build.op("Gather", first.source, indices, axis=first.axis)


@SPLITS.rule("Concat", exact=True)
def concat_before_shared_work(node: Node, build: Builder) -> Outcome:
    """An elementwise operator or a change of shape on every operand of a Concat is done once, after it."""
    first = node.inputs[0].producer
    if first is None or (first.op not in UNARY and first.op not in RESHAPES) or holds_sizes(node.output):
        return None
    family = RESHAPES if first.op in RESHAPES else (first.op,)
    makers = [maker for value in node.inputs if (maker := value.sole_producer(*family))]
    sources = [maker.inputs[0] for maker in makers]
    axis = axis_of(node)
    if len(makers) < max(len(node.inputs), 2) or axis is None or any(map(is_quantized, [node, *makers])):
        return None
    if any(source.dtype != sources[0].dtype for source in sources) or sources[0].dtype not in MOVABLE:
        return None
    if first.op in UNARY:
        if any(
            not same_work(m, first) or m.inputs[1:] != first.inputs[1:] or is_fused_at_load(m, build)
            for m in makers
        ):
            return None
        return build.like(first, build.like(node, *sources), *first.inputs[1:])
    shapes, wanted = [source.shape for source in sources if source.shape is not None], node.output.shape
    if len(shapes) < len(sources) or wanted is None or (along := joining_axis(shapes, wanted[:axis])) is None:
        return None
    joined = build.concat(sources, along)
    route = reshape_route(joined.shape, wanted)
    return None if route is None else follow(route, joined, build)
