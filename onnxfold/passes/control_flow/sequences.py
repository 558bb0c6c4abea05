"""Sequences whose length is known, read as the tensors in them."""

from __future__ import annotations

from onnxfold.ir import Node, dtypes
from onnxfold.ops.accessors import axis_of
from onnxfold.passes.control_flow.bodies import stacked_along
from onnxfold.passes.control_flow.definitions import SEQUENCES
from onnxfold.passes.layout.neighbours import MOVABLE
from onnxfold.rewrite import Builder, Outcome

_EDITS = ("SequenceInsert", "SequenceErase")
_READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence", *_EDITS)
# A longer split stays a sequence: its pieces would each need a name, and often a node.
_MAX_PIECES = 256
# A sequence that others still read is listed again only up to this length, or the file would grow as n².
_MAX_RELISTED = 16


def _position(node: Node, length: int) -> int | None:
    """Return the constant place, from the front, that a node reads, erases or inserts at."""
    inserts = node.op == "SequenceInsert"
    given = node.input(2 if inserts else 1)
    position = (length if inserts else -1) if given is None else given.scalar
    if position is None or not -length <= position < length + inserts:
        return None
    return int(position + length if position < 0 else position)


@SEQUENCES.rule(*_EDITS, keeps_bits=True)
def construct_edited_sequence(node: Node, build: Builder) -> Outcome:
    """Insertions and erasures at constant places, from a known start, become one SequenceConstruct."""
    first = node.inputs[0].made_by("SequenceConstruct", "SequenceEmpty")
    if first is None or (len(first.output.uses) > 1 and len(first.inputs) > _MAX_RELISTED):
        return None
    items, last = list(first.inputs), None
    edit: Node | None = node
    while edit is not None and (position := _position(edit, len(items))) is not None:
        if edit.op == "SequenceInsert":
            items.insert(position, edit.inputs[1])
        else:
            del items[position]
        last, edit = edit, edit.output.sole_user(*_EDITS)
    if last is None or not items:
        return None
    if len(items) > _MAX_PIECES and any(reader.op in _EDITS for reader, _ in last.output.uses):
        return None  # Listing it again at each further edit would take n² time.
    return {last.output: build.op("SequenceConstruct", *items)}


@SEQUENCES.rule("SequenceAt", "SequenceLength", "ConcatFromSequence", keeps_bits=True)
def read_constructed_sequence(node: Node, build: Builder) -> Outcome:
    """An element, the length or the Concat of a constructed sequence comes from its tensors."""
    maker = node.inputs[0].made_by("SequenceConstruct", "SequenceEmpty")
    if maker is None:
        return None
    items = maker.inputs
    if node.op == "SequenceLength":
        return build.const(len(items))
    if node.op == "SequenceAt":
        position = _position(node, len(items))
        return None if position is None else items[position]
    if not items:
        return None
    axis = node.attr("axis")
    if node.attr("new_axis"):
        items = [build.unsqueeze(item, [axis]) for item in items]
    return build.concat(items, axis)


def _piece_sizes(split: Node) -> list[int] | None:
    x, given, axis = split.inputs[0], split.input(1), axis_of(split)
    if given is not None and given.rank != 0:
        return given.ints
    size = None if axis is None or x.shape is None else x.shape[axis]
    step = 1 if given is None else given.scalar
    if not isinstance(size, int) or step is None or step <= 0 or size > step * _MAX_PIECES:
        return None
    return [min(step, size - start) for start in range(0, size, step)]


def _drops_axis(split: Node) -> bool:
    return split.input(1) is None and not split.attr("keepdims")


@SEQUENCES.rule("SplitToSequence", keeps_bits=True)
def split_into_tensors(node: Node, build: Builder) -> Outcome:
    """A split into a known number of pieces becomes a Split, if the sequence then goes."""
    x, sizes = node.inputs[0], _piece_sizes(node)
    # Runtimes disagree on whether `keepdims` counts beside given sizes, so only its default is followed.
    if not sizes or x.dtype not in MOVABLE or not node.attr("keepdims"):
        return None
    for reader, _ in node.output.uses:
        if reader.op not in _READERS or reader.frozen or reader.attr("new_axis"):
            return None
        if (
            reader.op not in ("SequenceLength", "ConcatFromSequence")
            and _position(reader, len(sizes)) is None
        ):
            return None
    return build.op("SequenceConstruct", *build.split(x, sizes, node.attr("axis")))


@SEQUENCES.rule("SequenceAt", "SequenceLength", "ConcatFromSequence", keeps_bits=True)
def read_unbound_tensor(node: Node, build: Builder) -> Outcome:
    """An element, the length or the stack of a tensor's unbound slices comes from the tensor."""
    split = node.inputs[0].made_by("SplitToSequence")
    if split is None or not _drops_axis(split) or (axis := axis_of(split)) is None:
        return None
    x = split.inputs[0]
    if node.op == "SequenceAt":
        return build.op("Gather", x, node.inputs[1], axis=axis) if node.inputs[1].rank == 0 else None
    if x.shape is None:
        return None
    if node.op == "SequenceLength":
        size = x.shape[axis]
        if isinstance(size, int):
            return build.const(size)
        return build.op("Gather", build.op("Shape", x), build.const(axis, dtypes.INT64))
    return stacked_along(x, axis, node, build)
