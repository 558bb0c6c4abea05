"""Decide the If that exporters put around `squeeze(axis)`, where a Reshape's -1 gave that axis."""

from __future__ import annotations

from onnxfold.infer import known_elements
from onnxfold.ir import Dim, Graph, Node, Value
from onnxfold.ir.dim import product
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops.accessors import from_front, given_axes
from onnxfold.passes.shapes.definitions import SQUEEZES
from onnxfold.rewrite import Builder, Outcome


@SQUEEZES.rule("If", keeps_bits=True)
def inline_guarded_squeeze(node: Node, build: Builder) -> Outcome:
    """An If on whether a Reshape's -1 came out as 1 becomes the branch that the other sizes imply."""
    test = node.inputs[0].made_by("Equal")
    sides = [known_elements(value) for value in test.inputs] if test is not None else []
    asked = next((side[0] for side in sides if side and len(side) == 1 and side != (1,)), None)
    if asked is None or (1,) not in sides:
        return None
    size = next((found for x in node.captures() if (found := _size_unless_empty(x, asked)) is not None), None)
    if size is None:
        return None
    taken, other = node.attr("then_branch"), node.attr("else_branch")
    # A computed size of 0 copies the input's, and the -1 then is 0. That is not 1 either way; but in place of
    # a 1 it takes the other branch, so that run must be one that the model's interface rules out.
    if size != 1:
        taken = other
    elif not (_squeezes(taken, asked) and _only_branch_that_fits(node, taken, other, build)):
        return None
    if taken.initializers:
        return None
    return dict(zip(node.outputs, build.inline(taken, {}, keep_names=True), strict=True))


def _size_unless_empty(x: Value, asked: Dim) -> int | None:
    """Return the number that a dim is on each run with data, if it stands where a Reshape had its -1."""
    reshape = x.made_by("Reshape")
    if reshape is None or x.shape is None or (source := reshape.inputs[0].shape) is None:
        return None
    target = list(known_elements(reshape.inputs[1]) or ())
    if -1 not in target or len(target) != len(x.shape) or x.shape[target.index(-1)] != asked:
        return None
    if not reshape.attr("allowzero"):
        target = [
            source[axis] if size == 0 and axis < len(source) else size for axis, size in enumerate(target)
        ]
    size = exact_div(product(source), -product(target))
    return size if isinstance(size, int) and size > 0 else None


def _squeezes(branch: Graph, size: Dim) -> bool:
    """Tell whether a branch drops an axis of this size, and so is not meant for any size but 1."""
    for node in branch:
        shape = node.inputs[0].shape if node.op == "Squeeze" else None
        if shape and any(shape[axis] == size for axis in from_front(given_axes(node), len(shape)) or ()):
            return True
    return False


def _only_branch_that_fits(node: Node, branch: Graph, other: Graph, build: Builder) -> bool:
    """A declared rank may be wrong, so it counts only where every run with data is proved to have it."""
    graph = node.graph
    if graph.owner is not None:
        return False
    ranks, others = (build.context.inference.ranks_after(node, each) for each in (branch, other))
    return any(
        ranks.get(value) == (declared := len(info.type.tensor_type.shape.dim))
        and others.get(value) not in (None, declared)
        for value, info in zip(graph.outputs, graph.output_infos, strict=True)
        if info.type.tensor_type.HasField("shape")
    )
