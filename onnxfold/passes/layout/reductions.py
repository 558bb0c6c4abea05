"""Reductions that only change the shape, and changes of shape that a reduction can do."""

from __future__ import annotations

from onnxfold.ir import Node
from onnxfold.ops.accessors import reduced_axes
from onnxfold.ops.traits import ARG_REDUCTIONS, PLAIN_REDUCTIONS, REDUCTIONS, RESHAPES
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.definitions import MOVE
from onnxfold.passes.layout.neighbours import holds_sizes
from onnxfold.rewrite import Builder, Outcome


@MOVE.rule(*sorted(PLAIN_REDUCTIONS), exact=True)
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
    reduction = node.inputs[0].sole_producer(*REDUCTIONS, *ARG_REDUCTIONS)
    if reduction is None or holds_sizes(node.output) or not (axes := reduced_axes(reduction)):
        return None
    source, keeps = reduction.inputs[0].shape or (), not reduction.attr("keepdims")
    sizes = [1 if axis in axes else size for axis, size in enumerate(source) if keeps or axis not in axes]
    if node.output.shape != tuple(sizes) or is_quantized(reduction):
        return None
    return build.along(reduction, reduction.inputs[:1], axes, keepdims=int(keeps))[0]
