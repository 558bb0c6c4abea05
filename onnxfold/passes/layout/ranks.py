"""Work on four axes in place of five or six, which many NPUs and converters refuse."""

from __future__ import annotations

from onnxfold.ir import Node, Shape, Value
from onnxfold.ops.axes import data_inputs
from onnxfold.ops.traits import RESHAPES
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.merged_axes import MERGING, at_rank
from onnxfold.passes.layout.neighbours import would_broadcast_slowly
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
    ends = [_end_of(value) for value in node.outputs]
    if None in ends or not all(map(_is_free_to_reshape, data_inputs(node))):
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
            route = end and reshape_route(new.shape, end.shape, end.producer)
            if end and route is not None and not (route and end is old):
                found[end] = follow(route, new, build)
        if len(found) == len(ends):
            return found
    return None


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
