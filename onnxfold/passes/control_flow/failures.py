"""Prove that a node runs on whatever its inputs may hold, so that it may run where it was not asked to."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from onnxfold.infer import known_elements
from onnxfold.ir import Node, Shape, dtypes
from onnxfold.ir.dim import MAX_SIZE, product
from onnxfold.ir.dim_bounds import at_least
from onnxfold.ops.accessors import axis_of, broadcasts, from_front, permutation
from onnxfold.ops.traits import BROADCASTING, SHAPE_READERS, UNARY
from onnxfold.passes.common.matching import is_single
from onnxfold.passes.layout.neighbours import MOVABLE
from onnxfold.passes.layout.pieces import cuts_of


def cannot_fail(node: Node) -> bool:
    """Judge by the inputs alone: what is known of the outputs assumes that the node ran."""
    given = [value for value in node.inputs if value.name]
    if not given or any(value.dtype not in MOVABLE for value in given):
        return False
    if node.op in SHAPE_READERS or (node.op in UNARY and len(given) == 1):
        return True
    shapes = [value.shape for value in given if value.shape is not None]
    if len(shapes) < len(given):
        return False
    if node.op == "Clip":
        return all(shape == () for shape in shapes[1:])
    if node.op in BROADCASTING:
        divides = node.op in ("Div", "Mod", "Pow") and given[0].dtype not in dtypes.FLOATS
        return _broadcast(shapes) and broadcasts(node) and (not divides or (given[1].scalar or 0) > 0)
    if node.op == "MatMul":
        left, right = shapes
        return (
            min(len(left), len(right)) >= 2 and left[-1] == right[-2] and _broadcast([left[:-2], right[:-2]])
        )
    return _moves_data_safely(node, shapes)


def _broadcast(shapes: Sequence[Shape]) -> bool:
    return all(len(set(sizes) - {1}) <= 1 for sizes in zip_longest(*map(reversed, shapes), fillvalue=1))


def _moves_data_safely(node: Node, shapes: list[Shape]) -> bool:
    op, shape = node.op, shapes[0]
    if op == "Transpose":
        perm = permutation(node)
        return perm is not None and len(perm) == len(shape)
    if op == "Unsqueeze":
        added = node.ints("axes", 1)
        return bool(added and from_front(added, len(shape) + len(added)))
    if op == "Squeeze":
        axes = from_front(node.ints("axes", 1), len(shape))
        return axes is not None and all(shape[axis] == 1 for axis in axes)
    if op == "Concat":
        axis = axis_of(node)
        return axis is not None and len({(len(s), s[:axis], s[axis + 1 :]) for s in shapes}) == 1
    if op == "Slice":
        cuts = cuts_of(node)
        return (
            cuts is not None
            and all(len(s) == 1 for s in shapes[1:])
            and all(cut.step in (1, -1) for cut in cuts)
        )
    if op == "Gather":
        axis, indices = axis_of(node), node.inputs[1].ints
        if axis is None or not indices:
            return False
        return at_least(shape[axis], max(max(indices) + 1, -min(indices)))
    if op == "Range":
        limits = [known_elements(value) for value in node.inputs[:2]]
        # Its length must be one that some tensor has, or it could ask for any amount of memory.
        return (
            all(map(is_single, node.inputs))
            and node.inputs[2].scalar == 1
            and _are_sizes(limits[0])
            and _are_sizes(limits[1])
        )
    sizes = known_elements(node.inputs[-1]) if len(shapes[-1]) == 1 else None
    if sizes is None:
        return False
    if op == "Reshape":
        return sizes == (-1,) or (
            all(at_least(size, 1) for size in sizes) and product(sizes) == product(shape)
        )
    if op == "Expand":
        return _are_sizes(sizes) and _broadcast([shape, sizes])
    return op == "ConstantOfShape" and _are_sizes(sizes)


def _are_sizes(dims: Shape | None) -> bool:
    return dims is not None and all(at_least(dim, 0) and at_least(MAX_SIZE, dim) for dim in dims)
