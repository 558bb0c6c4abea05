"""Fuse rotary position embeddings."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Node, Shape, Value
from onnxfold.passes.common.matching import operand_orders
from onnxfold.passes.fuse.attention.definitions import PASS
from onnxfold.passes.fuse.attention.heads import Enlarger, Extent, as_packed, readings, unpacked
from onnxfold.passes.fuse.attention.pairs import Pairing, columns, half_table, joined, pairing_of
from onnxfold.passes.fuse.savings import FUSED_TYPES, nodes_saved
from onnxfold.passes.fuse.sizes import Sizes, accepted_sizes
from onnxfold.passes.fuse.views import origins, whole
from onnxfold.rewrite import Builder, Outcome
from onnxfold.tuples import NamedTuple


class Rotation(NamedTuple):
    """Each pair `(a, b)` of x becomes `(a cos - b sin, b cos + a sin)`. The tables have a column a pair."""

    x: Value
    cos: Value
    sin: Value
    interleaved: bool


def _factors(value: Value) -> list[tuple[Value, Value]]:
    node = value.sole_producer("Mul")
    return list(operand_orders(node)) if node else []


@PASS.rule("Add")
def fuse_rotary_embedding(add: Node, build: Builder) -> Outcome:
    """`x * cos + rotate_half(x) * sin`, by halves or interleaved, becomes RotaryEmbedding."""
    if add.output.rank != 4 or not all(value.made_by("Mul") for value in add.inputs):
        return None
    if not build.has("RotaryEmbedding") or add.output.dtype not in FUSED_TYPES:
        return None
    sizes = accepted_sizes(build.context)
    for straight, turned in operand_orders(add):
        for x, cos in _factors(straight):
            for swapped, sin in _factors(turned):
                pairing = pairing_of(swapped, x, sizes)
                if pairing is None:
                    continue
                # The first of each pair needs `-sin` and the second `sin`, whichever factor holds the sign.
                cos_half = half_table(build, cos, Pairing(pairing.interleaved, 1, 1), x, sizes)
                sin_half = half_table(build, sin, pairing._replace(first=-pairing.first), x, sizes)
                if cos_half is not None and sin_half is not None:
                    return _stage(
                        build, Rotation(x, cos_half, sin_half, pairing.interleaved), add.output, sizes
                    )
    return None


@PASS.rule("Concat")
def fuse_rotated_pairs(concat: Node, build: Builder) -> Outcome:
    """`a cos - b sin` joined with `b cos + a sin` becomes RotaryEmbedding."""
    if len(concat.inputs) != 2 or concat.output.dtype not in FUSED_TYPES or not build.has("RotaryEmbedding"):
        return None
    sizes = accepted_sizes(build.context)
    flatten = concat.output.sole_user("Reshape") if concat.output.rank == 5 else None
    result = flatten.output if flatten else concat.output
    parts = joined(result, sizes) if result.rank == 4 else None
    real, imaginary = (
        (parts.first.sole_producer("Sub"), parts.second.sole_producer("Add")) if parts else (None, None)
    )
    if parts is None or real is None or imaginary is None:
        return None
    terms = {frozenset(pair) for value in imaginary.inputs for pair in _factors(value)}
    for a, cos in _factors(real.inputs[0]):
        for b, sin in _factors(real.inputs[1]):
            first, second = columns(a), columns(b)
            if terms != {frozenset((b, cos)), frozenset((a, sin))} or first is None or second is None:
                continue
            if first.x is second.x and (first.part, second.part) == (
                (parts.interleaved, 0),
                (parts.interleaved, 1),
            ):
                fused = _stage(build, Rotation(first.x, cos, sin, parts.interleaved), result, sizes)
                return fused and {result: fused}
    return None


def _stage(build: Builder, rotation: Rotation, result: Value, sizes: Sizes) -> Value | None:
    x, shape, full = rotation.x, sizes.of(rotation.x), sizes.of(result)
    if shape is None or full is None or len(shape) != 4 or not isinstance(size := shape[3], int):
        return None
    tables = [(1, 1, 1, 1, *(sizes.of(table) or ())) for table in (rotation.cos, rotation.sin)]
    if not all(len(t) <= 8 and t[-1] == size // 2 for t in tables):
        return None
    # Enlarging x pays only over many layers, so it waits until the user asks for these operators.
    enlarged = [own for own, wanted in zip(shape, full, strict=True) if own != wanted]
    if any(isinstance(own, int) or not sizes.assume for own in enlarged):
        return None
    # The heads are the axis along which the tables do not vary.
    axis = next((axis for axis in (1, 2) if all(table[axis - 4] == 1 for table in tables)), None)
    if axis is None or not isinstance(heads := shape[axis], int):
        return None
    options = []
    if axis == 1:
        found = [h for h in readings(x, shape, sizes) if h.view.scale == 1 and h.number == heads]
        options = [value for value in (as_packed(build, h) for h in found[1:]) if value is not None]
    packed = max(options[::-1], key=lambda value: nodes_saved({x: value}), default=None)
    if axis == 2:
        packed = build.reshape(x, [0, 0, heads * size])
    source, enlarger = packed or x, Enlarger(build)
    for place, own in ((0, 0), (1 if packed else 2, 3 - axis)):
        # A dynamic size of x may be 1 at run time, where the tables have more rows.
        rows = [
            Extent(table, len(padded) - 8 + own, padded[own - 4])
            for table, padded in zip((rotation.cos, rotation.sin), tables, strict=True)
        ]
        source = enlarger.enlarged(Extent(source, place, shape[own]), full[own], rows)
    cos, sin = (
        _at_full_batch(build, table, axis, source, (full[0], full[3 - axis]), sizes)
        for table in (rotation.cos, rotation.sin)
    )
    y = build.op(
        "RotaryEmbedding",
        source,
        cos,
        sin,
        interleaved=rotation.interleaved or None,
        num_heads=packed and heads,
    )
    if packed is None:
        return y
    return unpacked(build, y, heads, size) if axis == 1 else build.reshape(y, [0, 0, heads, size])


def _at_full_batch(build: Builder, table: Value, axis: int, x: Value, rows: Shape, sizes: Sizes) -> Value:
    """Stage a table as `[batch, sequence, pairs]`: the operator does not broadcast it."""
    rank = table.rank or 0
    if rank + axis >= 4:
        unsqueeze = table.made_by("Unsqueeze")
        added = unsqueeze.ints("axes", 1) if unsqueeze else None
        is_undone = unsqueeze is not None and added in ([axis - 4], [rank + axis - 4])
        table = unsqueeze.inputs[0] if unsqueeze and is_undone else build.squeeze(table, [rank + axis - 4])
    own = sizes.of(table) or ()
    if own[:-1] == rows:
        return table
    if all(isinstance(size, int) for size in rows):
        return build.op("Expand", table, np.array([*rows, 1]))
    batch, length = build.op("Shape", x, end=1), build.op("Shape", x, start=-2, end=-1)
    tail = [build.const([1, 1])] if own[-2:-1] == rows[1:] else [length, build.const([1])]
    return build.op("Expand", table, build.concat([batch, *tail], 0))


@PASS.rule("Concat", exact=True)
def fuse_partial_rotation(concat: Node, build: Builder) -> Outcome:
    """The leading columns, rotated and joined with the rest again, become one RotaryEmbedding."""
    if len(concat.inputs) != 2 or concat.output.rank != 4 or concat.attr("axis") not in (3, -1):
        return None
    turned, rest = concat.inputs
    restore = turned.sole_producer("Reshape")
    rotary = (restore.inputs[0] if restore else turned).sole_producer("RotaryEmbedding")
    if rotary is None or rotary.attr("rotary_embedding_dim"):
        return None
    flatten = rotary.inputs[0].made_by("Reshape") if restore else None
    leading = flatten.inputs[0] if flatten else rotary.inputs[0]
    cut, sizes = leading.made_by("Slice", "Split"), Sizes(assume=False)
    shape, part = concat.output.shape or (), turned.shape or ()
    if cut is None or cut.inputs[0].shape != shape or leading.shape != part or len(part) != 4:
        return None
    x, (heads, size), width = cut.inputs[0], shape[2:], part[3]
    if not (isinstance(size, int) and isinstance(width, int)):
        return None
    for value, start, count in ((leading, 0, width), (rest, width, size - width)):
        if dict(origins(value, sizes)).get(x, ()) != whole(shape).narrowed(3, start, count):
            return None
    if restore is None:
        number = shape[1] if isinstance(shape[1], int) and build.target.has_quirk("rotary-heads") else None
        return build.like(rotary, x, *rotary.inputs[1:], rotary_embedding_dim=width, num_heads=number)
    if (
        not isinstance(heads, int)
        or rotary.output.shape != (*shape[:2], heads * width)
        or heads != rotary.attr("num_heads")
    ):
        return None
    y = build.like(
        rotary, build.reshape(x, [0, 0, heads * size]), *rotary.inputs[1:], rotary_embedding_dim=width
    )
    return build.reshape(y, [0, 0, heads, size])
