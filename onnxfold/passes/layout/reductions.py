"""Reductions that only change the shape, and changes of shape that a reduction can do."""

from __future__ import annotations

from onnxfold.ir import Node, Value
from onnxfold.ops.accessors import from_front
from onnxfold.ops.traits import REDUCTIONS, RESHAPES
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.definitions import MOVE
from onnxfold.passes.layout.neighbours import holds_sizes, sole_producer_beside
from onnxfold.rewrite import Builder, Outcome

ARG_REDUCTIONS = ("ArgMax", "ArgMin")
_KEEP_ONE_ELEMENT = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


def reduced_axes(node: Node) -> list[int] | None:
    """Return the sorted axes that a reduction, ArgMax or ArgMin works on."""
    rank = node.inputs[0].rank
    axes = from_front([node.attr("axis")] if node.op in ARG_REDUCTIONS else node.ints("axes", 1), rank)
    if rank is None or axes is None or (not axes and node.attr("noop_with_empty_axes")):
        return None
    return sorted(axes) or list(range(rank))


def with_axes(reduction: Node, x: Value, axes: list[int], build: Builder, **attributes: int) -> Value:
    """Stage a reduction, ArgMax or ArgMin again, over other axes of another tensor."""
    if reduction.op in ARG_REDUCTIONS:
        return build.like(reduction, x, axis=axes[0], **attributes)
    if "axes" in (reduction.operator.schema.attributes if reduction.operator.schema else ()):
        return build.like(reduction, x, axes=axes, **attributes)
    return build.like(reduction, x, axes, **attributes)


def spelt_alike(reduction: Node, axes: list[int], build: Builder) -> list[int]:
    """Write the last axis as -1, by which runtimes recognise a spelt-out norm, where that adds no risk."""
    is_last = [axis + 1 for axis in axes] == [reduction.inputs[0].rank]
    was_negative = min(reduction.ints("axes", 1) or [0]) < 0
    return (
        [-1] if is_last and (was_negative or not build.target.has_quirk("reduce-empty-from-back")) else axes
    )


@MOVE.rule(*_KEEP_ONE_ELEMENT, exact=True)
def remove_unit_reduction(node: Node, build: Builder) -> Outcome:
    """A sum, mean, product or extreme over axes of size 1 only changes the shape."""
    x = node.inputs[0]
    if x.shape is None or 1 not in x.shape or holds_sizes(x) or is_quantized(node):
        return None
    axes = reduced_axes(node)
    if not axes or any(x.shape[axis] != 1 for axis in axes):
        return None
    return x if node.attr("keepdims") else build.squeeze(x, axes)


@MOVE.rule(*sorted(RESHAPES), exact=True)
def fold_reshape_into_reduction(node: Node, build: Builder) -> Outcome:
    """Dropping or restoring the axes that were just reduced is the reduction's `keepdims`."""
    reduction = sole_producer_beside(node.inputs[0], node, *REDUCTIONS, *ARG_REDUCTIONS)
    if reduction is None or holds_sizes(node.output) or not (axes := reduced_axes(reduction)):
        return None
    source, keeps = reduction.inputs[0].shape or (), not reduction.attr("keepdims")
    sizes = [1 if axis in axes else size for axis, size in enumerate(source) if keeps or axis not in axes]
    if node.output.shape != tuple(sizes) or is_quantized(reduction):
        return None
    return with_axes(reduction, reduction.inputs[0], axes, build, keepdims=int(keeps))
