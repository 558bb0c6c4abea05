"""Do a node's work within a target's limit on ranks, between changes of shape that then cancel."""

from __future__ import annotations

from collections.abc import Iterator

from onnxfold.ir import Node, Shape, Value, dtypes
from onnxfold.ops.accessors import axis_of, permutation, reduced_axes
from onnxfold.ops.traits import BROADCASTING, PLAIN_REDUCTIONS, RESHAPES
from onnxfold.passes.layout.merged_axes import MERGING, at_rank
from onnxfold.passes.lower.rank_views import Views, origin_of
from onnxfold.passes.primitives.speller import NoSpellingError
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "lower-ranks", Phase.FIT, "Merge axes, so that no node has more than the target takes.", default=False
)

# With three axes, any one can be set apart from those before and after it.
_LEAST_RANK = 3


@PASS.rule(*sorted(MERGING), "MatMul", keeps_bits=True)
def merge_axes_for_target(node: Node, build: Builder) -> Outcome:
    """A node with too many axes merges those that it treats alike, in several steps if one will not do."""
    limit = build.target.rank_limit(node)
    ranks = [value.rank for value in (*node.inputs, *node.outputs) if value.name]
    if limit is None or all(rank is not None and rank <= limit for rank in ranks):
        return None
    if None in ranks:
        return "the rank of its input is not known"
    try:
        for outputs in _ways(node, limit, Views(build)):
            if all(new.rank is not None and new.rank <= limit for new in outputs):
                pairs = zip(node.outputs, outputs, strict=True)
                return {old: Views(build).of(new, old.shape or ()) for old, new in pairs if old.uses}
    except NoSpellingError as error:
        return str(error)
    return f"its axes do not merge into {limit}"


@PASS.rule(*sorted(RESHAPES), "Shape", "Size", keeps_bits=True)
def bypass_high_rank(node: Node, build: Builder) -> Outcome:
    """A change of shape, or a size, is taken from the tensor as it was before it had too many axes."""
    x, limit = node.inputs[0], build.target.max_rank
    if limit is None or (x.rank or 0) <= limit or (source := origin_of(x)) is x:
        return None
    if node.op == "Size":
        return build.like(node, source)
    try:
        if node.op == "Shape":
            return Views(build).sizes(node.output.symbolic) if node.output.symbolic else None
        return None if node.output.shape is None else Views(build).of(x, node.output.shape)
    except NoSpellingError as error:
        return str(error)


def _ways(node: Node, limit: int, views: Views) -> Iterator[list[Value]]:
    """Yield outputs that hold the right elements in the right order, whatever their shape."""
    if node.op != "MatMul":
        yield from at_rank(node, limit, views.of, views.build)
    if limit < _LEAST_RANK:
        return
    x, shape = node.inputs[0], node.output.shape or ()
    if node.op == "Transpose" and (perm := permutation(node)) is not None:
        yield [_transposed(x, perm, limit, views)]
    elif node.op == "Expand":
        yield [_stretched(x, shape, views)]
    elif node.op in BROADCASTING:
        operands = [
            v if v.shape == () else views.grouped(_stretched(v, shape, views), shape) for v in node.inputs
        ]
        yield [views.build.like(node, *operands)]
    elif node.op == "Gather" and (axis := axis_of(node)) is not None:
        sizes, indices = list(x.shape or ()), node.inputs[1]
        rows = views.grouped(x, sizes[:axis], [sizes[axis]], sizes[axis + 1 :])
        yield [views.build.like(node, rows, views.grouped(indices, indices.shape or ()), axis=1)]
    elif node.op == "MatMul":
        yield [_multiplied(node, views)]
    elif node.op in PLAIN_REDUCTIONS and (axes := reduced_axes(node)) and _reduces_in_steps(node):
        sizes = list(x.shape or ())
        for axis in axes:
            x = views.build.reduce(
                node.op, views.grouped(x, sizes[:axis], [sizes[axis]], sizes[axis + 1 :]), [1]
            )
            sizes[axis] = 1
        yield [x]


def _reduces_in_steps(node: Node) -> bool:
    return node.op != "ReduceMean" or node.output.dtype in dtypes.FLOATS  # Each step would truncate.


def _transposed(x: Value, perm: list[int], limit: int, views: Views) -> Value:
    """Bring the axes to their places from the front, each time by swapping two blocks."""
    shape, order = x.shape or (), sorted(perm)
    for place, axis in enumerate(perm):
        if (start := order.index(axis)) == place:
            continue
        end = start + 1
        while end < len(order) and (limit == _LEAST_RANK or order[end] == perm[place + end - start]):
            end += 1
        blocks = [order[:place], order[place:start], order[start:end], order[end:]][: 3 + (end < len(order))]
        view = views.grouped(x, *[[shape[each] for each in block] for block in blocks])
        x = views.build.transpose(view, [0, 2, 1, 3][: len(blocks)])
        order[place:end] = blocks[2] + blocks[1]
    return x


def _stretched(x: Value, wanted: Shape, views: Views) -> Value:
    """Broadcast one axis at a time."""
    sizes = [*[1] * (len(wanted) - (x.rank or 0)), *(x.shape or ())]
    for axis, size in enumerate(wanted):
        if sizes[axis] != size:
            view = views.grouped(x, sizes[:axis], [sizes[axis]], sizes[axis + 1 :])
            x, sizes[axis] = views.build.op("Expand", view, views.sizes((1, size, 1))), size
    return x


def _multiplied(node: Node, views: Views) -> Value:
    (a, b), build = node.inputs, views.build
    left, right = a.shape or (), b.shape or ()
    if len(right) <= 2:
        return build.like(node, views.grouped(a, left[:-1], left[-1:]), b)
    if len(left) == 1:
        return build.like(node, a, views.grouped(b, right[:-2], right[-2:-1], right[-1:]))
    batch = (node.output.shape or ())[:-2]
    operands = [
        views.grouped(_stretched(x, (*batch, *shape[-2:]), views), batch, shape[-2:-1], shape[-1:])
        for x, shape in ((a, left), (b, right))
    ]
    return build.like(node, *operands)
