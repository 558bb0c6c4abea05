"""Repeated key and value heads, and rotary embeddings, where the opset has no operator for them."""

from __future__ import annotations

import math
from itertools import islice

import numpy as np

from onnxfold.infer.shapes_indexing import cut_span
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import axis_of, permutation
from onnxfold.ops.traits import RESHAPES
from onnxfold.passes.common.matching import operand_orders, with_constant
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.definitions import ATTENTION
from onnxfold.passes.layout.neighbours import MAX_INDICES, MAX_READERS, holds_sizes
from onnxfold.passes.layout.pieces import cuts_of, static_sizes
from onnxfold.passes.layout.spelling import follow, reshape_route
from onnxfold.rewrite import Builder, Outcome

# Each width takes a table of signs, which all layers share.
_WIDEST_HEAD = 256


@ATTENTION.rule(*sorted(RESHAPES), keeps_bits=True)
def gather_repeated_heads(node: Node, build: Builder) -> Outcome:
    """A new axis that is expanded and merged into the one before it, as for shared heads, is one Gather."""
    repeat = node.inputs[0].sole_producer("Expand", "Tile")
    spread = None if repeat is None else repeat.inputs[0].made_by(*RESHAPES)
    if repeat is None or spread is None or holds_sizes(node.output) or is_quantized(repeat):
        return None
    x, narrow, wide = spread.inputs[0], spread.output.shape, repeat.output.shape
    if narrow is None or wide is None or len(narrow) != len(wide):
        return None
    grown = [axis for axis, size in enumerate(narrow) if size != wide[axis]]
    if len(grown) != 1 or (new := grown[0]) == 0 or narrow[new] != 1 or new == len(narrow) - 1:
        return None
    heads, copies = wide[new - 1], wide[new]
    if not (isinstance(heads, int) and isinstance(copies, int)) or not 0 < heads * copies <= MAX_INDICES:
        return None
    if x.shape != (*narrow[:new], *narrow[new + 1 :]):
        return None
    gathered = build.op("Gather", x, np.arange(heads, dtype=np.int64).repeat(copies), axis=new - 1)
    route = reshape_route(gathered.shape, node.output.shape, node)
    if route is None or (route and len(spread.output.uses) > 1):
        return None
    return follow(route, gathered, build)


@ATTENTION.rule("MatMul", exact=True)
def broadcast_single_head(node: Node, build: Builder) -> Outcome:
    """One head that all queries share need not be repeated, since MatMul broadcasts it."""
    queries, operand = node.inputs
    swap = operand.sole_producer("Transpose")
    gather = (operand if swap is None else swap.inputs[0]).made_by("Gather")
    if gather is None or gather.inputs[1].rank != 1 or (axis := axis_of(gather)) is None:
        return None
    x, indices = gather.inputs[0], gather.inputs[1].ints
    if (
        x.shape is None
        or queries.shape is None
        or len(queries.shape) != len(x.shape)
        or axis >= len(x.shape) - 2
    ):
        return None
    if not indices or x.shape[axis] != 1 or queries.shape[axis] != len(indices) or is_quantized(node):
        return None
    if swap is None:
        return build.like(node, queries, x)
    perm = permutation(swap)
    return build.like(node, queries, build.like(swap, x)) if perm and perm[axis] == axis else None


@ATTENTION.rule("Mul", exact=True)
def move_signs_into_sines(node: Node, build: Builder) -> Outcome:
    """The half that a rotary embedding negates in every layer is negated once, in the table of sines."""
    if node.output.dtype not in dtypes.FLOATS:
        return None
    for rotated, sines in operand_orders(node):
        maker = rotated.sole_producer("Concat", "Reshape")
        if maker is None or not sines.shape or not rotated.shape or sines.shape[-1] != rotated.shape[-1]:
            continue
        found = _unsigned_halves(maker, build) if maker.op == "Concat" else _unsigned_pairs(maker, build)
        is_free = _is_shared_table(sines)
        if found is None or not (is_free or maker.op == "Reshape") or is_quantized(node):
            continue
        unsigned, signs = found
        factor = build.const(signs, sines.dtype, stem="signs")
        if is_free:
            return build.like(node, unsigned, build.op("Mul", sines, factor))
        return build.like(node, build.op("Mul", unsigned, factor), sines)
    return None


@ATTENTION.rule("Mul")
def move_score_scale_into_rotation(node: Node, build: Builder) -> Outcome:
    """The scale of attention scores goes into the shared tables that rotate queries and keys together."""
    found = with_constant(node)
    product = None if found is None else found[0].sole_producer("MatMul")
    if found is None or product is None or node.output.dtype not in (dtypes.FLOAT, dtypes.DOUBLE):
        return None
    scale, split = found[1].scalar, product.inputs[0].made_by("Split")
    if scale is None or not 2**-10 < scale < 1 or split is None or node.output.rank != product.output.rank:
        return None
    # The keys are the other piece, repeated or transposed on their way.
    path, keys = [product], product.inputs[1]
    while len(path) < 3 and (move := keys.sole_producer("Gather", "Transpose")):
        path, keys = [move, *path], move.inputs[0]
    rotation = split.inputs[0].sole_producer("Add") if split.graph is node.graph else None
    if rotation is None or set(split.outputs) != {product.inputs[0], keys} or len(split.outputs) != 2:
        return None
    terms = [term for value in rotation.inputs if (term := value.sole_producer("Mul"))]
    if len(terms) != 2 or any(len(value.uses) > 1 for value in split.outputs) or any(map(is_quantized, path)):
        return None
    root, scaled = build.const(math.sqrt(scale), node.output.dtype), []
    for term in terms:
        x, table = sorted(term.inputs, key=_is_shared_table)
        if not _is_shared_table(table) or _is_shared_table(x):
            return None
        scaled.append(build.like(term, x, build.op("Mul", table, root)))
    new = dict(
        zip(
            split.outputs,
            build.like_all(split, build.like(rotation, *scaled), *split.inputs[1:]),
            strict=True,
        )
    )
    for step in path:
        new[step.output] = build.like(step, *[new.get(value, value) for value in step.inputs])
    return new[product.output]


def _is_shared_table(value: Value) -> bool:
    """Tell whether one more Mul of a value costs nothing: it folds, or several layers will share it."""
    return can_rewrite(value) or (value.const is None and len(value.uses) > 1 and _only_scales(value))


def _only_scales(table: Value) -> bool:
    uses = islice(table.uses, MAX_READERS)
    return all(reader.op == "Mul" and reader.graph is table.graph for reader, _ in uses)


def _without_sign(value: Value) -> tuple[Value, int]:
    negation = value.sole_producer("Neg")
    return (value, 1) if negation is None else (negation.inputs[0], -1)


def _unsigned_halves(concat: Node, build: Builder) -> tuple[Value, list[int]] | None:
    """Stage a Concat along the last axis without the Neg of its operands, and return their signs."""
    axis = axis_of(concat)
    parts, signs = zip(*[_without_sign(value) for value in concat.inputs], strict=True)
    if -1 not in signs or axis is None or axis + 1 != concat.output.rank:
        return None
    sizes = static_sizes(concat.inputs, axis)
    if sizes is None or sum(sizes) > _WIDEST_HEAD:
        return None
    return build.like(concat, *parts), np.repeat(signs, sizes).tolist()


def _unsigned_pairs(reshape: Node, build: Builder) -> tuple[Value, list[int]] | None:
    """Stage a Gather for `stack([-x[..., 1::2], x[..., ::2]], -1)` with its last two axes merged."""
    concat = reshape.inputs[0].sole_producer("Concat")
    shape = reshape.output.shape or ()
    if concat is None or len(concat.inputs) != 2 or axis_of(concat) != len(shape):
        return None
    size = shape[-1]
    if not isinstance(size, int) or size % 2 or not 0 < size <= _WIDEST_HEAD:
        return None
    sources, starts, signs = [], [], []
    for value in concat.inputs:
        spread = value.sole_producer(*RESHAPES)
        if spread is None or value.shape != (*shape[:-1], size // 2, 1):
            return None
        half, sign = _without_sign(spread.inputs[0])
        cut = half.made_by("Slice")
        cuts = None if cut is None or cut.inputs[0].shape != shape else cuts_of(cut)
        if cut is None or not cuts or len(cuts) > 1 or (cuts[0].axis, cuts[0].step) != (len(shape) - 1, 2):
            return None
        span = cut_span(cuts[0], size)
        if span is None or not isinstance(span[0], int) or span[1] != size // 2:
            return None
        sources.append(cut.inputs[0])
        starts.append(span[0])
        signs.append(sign)
    if sources[0] is not sources[1]:
        return None
    indices = [start + offset for offset in range(0, size, 2) for start in starts]
    return build.op("Gather", sources[0], indices, axis=len(shape) - 1), signs * (size // 2)
