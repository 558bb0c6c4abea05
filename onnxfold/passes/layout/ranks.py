"""Work on four axes in place of five or six, which many NPUs and converters refuse."""

from __future__ import annotations

from onnxfold.ir import Node, Shape, Value
from onnxfold.ops.accessors import axis_of, permutation
from onnxfold.ops.axes import data_inputs
from onnxfold.ops.traits import RESHAPES
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.merged_axes import MERGING, at_rank
from onnxfold.passes.layout.neighbours import readers_among, would_broadcast_slowly
from onnxfold.passes.layout.pieces import drops_axis
from onnxfold.passes.layout.spelling import follow, reshape_route
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

# Late, since the fusions look for the spellings with more axes.
PASS = define_pass(
    "reduce-ranks", Phase.COMPACT, "Use four axes in place of five or more, where that takes no further node."
)

_RANK = 4


@PASS.rule(*sorted(MERGING), exact=True)
def merge_axes_between_reshapes(node: Node, build: Builder) -> Outcome:
    """A node of rank 5 or more between changes of shape works on four axes, if it treats some as one."""
    if all((value.rank or 0) <= _RANK for value in (*node.inputs, node.output)):
        return None
    ends = [end for value in node.outputs if (end := _end_of(value)) is not None]
    if len(ends) < len(node.outputs) or not all(map(_is_free_to_reshape, data_inputs(node))):
        return None

    def reshaped(x: Value, shape: Shape) -> Value | None:
        source = x.producer.inputs[0] if x.producer else x
        route = reshape_route(source.shape, shape)
        return None if route is None else follow(route, source, build)

    for outputs in at_rank(node, _RANK, reshaped, build):
        if would_broadcast_slowly(node, outputs[0].shape or (), build):
            continue
        found = {}
        for old, end, new in zip(node.outputs, ends, outputs, strict=True):
            route = reshape_route(new.shape, end.shape, end.producer)
            if route is not None and not (route and end is old):
                found[end] = follow(route, new, build)
        if len(found) == len(ends):
            return found
    return None


@PASS.rule("Transpose", keeps_bits=True)
def split_packed_heads(node: Node, build: Builder) -> Outcome:
    """Queries, keys and values that are gathered from a fifth axis are split from the axis of the heads."""
    packed, perm, picks = node.inputs[0], permutation(node), readers_among(node.output, ("Gather",))
    if packed.rank != _RANK + 1 or perm is None or not picks or len(picks) != len(node.output.uses):
        return None
    if (reshape := packed.sole_producer(*RESHAPES)) is None or (axis := axis_of(picks[0])) is None:
        return None
    shape, place, count = packed.shape or (), perm[axis], len(picks)
    indices = [
        pick.inputs[1].scalar if drops_axis(pick) and axis_of(pick) == axis else None for pick in picks
    ]
    if shape[place] != count or place == _RANK or not isinstance(heads := shape[place + 1], int):
        return None
    if {i % count for i in indices if i is not None and -count <= i < count} != set(range(count)):
        return None
    source = reshape.inputs[0]
    route = reshape_route(source.shape, (*shape[:place], count * heads, *shape[place + 2 :]))
    if route is None:
        return None
    order = [old - (old > place) for old in perm if old != place]
    pieces = build.split(
        build.transpose(follow(route, source, build), order), [heads] * count, order.index(place)
    )
    return {pick.output: pieces[pick.inputs[1].scalar] for pick in picks}


def _is_free_to_reshape(x: Value) -> bool:
    if x.shape in ((), (1,)) or (x.producer is None and can_rewrite(x)):
        return True
    reshape = x.sole_producer(*RESHAPES)
    return reshape is not None and _is_low(reshape.inputs[0])


def _end_of(value: Value) -> Value | None:
    """Return where a result is back at a low rank: after its change of shape, or at once."""
    reshape = value.sole_user(*RESHAPES)
    end = reshape.output if reshape is not None and reshape.inputs[0] is value else value
    return end if _is_low(end) else None


def _is_low(value: Value) -> bool:
    return value.rank is not None and value.rank <= _RANK
