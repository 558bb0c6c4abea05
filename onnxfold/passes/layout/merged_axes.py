"""Do a node's work at a lower rank, by merging the axes that it treats as one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, islice, pairwise
from typing import TypeAlias

from onnxfold.infer.reshape_target import expand_factors
from onnxfold.ir import Node, Shape, Value
from onnxfold.ir.dim import product
from onnxfold.ops.accessors import permutation
from onnxfold.ops.axes import ALONG_AXES, acted_axes, data_inputs, has_wide_parameters
from onnxfold.ops.traits import ELEMENTWISE, REDUCTIONS
from onnxfold.rewrite import Builder

# For each new axis, the old ones that it is made of. Those in no group have size 1.
Groups: TypeAlias = list[list[int]]
# Stages a tensor in another shape, or gives None where it will not.
Reshaper: TypeAlias = Callable[[Value, Shape], Value | None]

MERGING = ELEMENTWISE | ALONG_AXES | {"Expand", "Transpose"}
_MAX_TRIES = 12


def at_rank(node: Node, rank: int, reshaped: Reshaper, build: Builder) -> Iterator[list[Value]]:
    """Yield the node's outputs, computed from data of this rank, in each way that it can be reshaped to.

    They hold the right elements in the right order, and the caller gives them their shapes.
    """
    shapes = _data_shapes(node) if node.op in MERGING else None
    acted = [] if node.op in ("Expand", "Transpose") else acted_axes(node)
    if not shapes or acted is None or len(shapes[0]) <= rank or has_wide_parameters(node):
        return
    data = data_inputs(node)
    for groups in islice(_groupings(node, shapes, acted, rank), _MAX_TRIES):
        merged = [tuple(product(shape[axis] for axis in group) for group in groups) for shape in shapes]
        operands = [
            x if x.shape in ((), (1,)) else reshaped(x, to) for x, to in zip(data, merged, strict=False)
        ]
        inputs = [x for x in operands if x is not None]
        if len(inputs) == len(data) and (outputs := _staged(node, inputs, groups, acted, merged, build)):
            yield outputs


def _data_shapes(node: Node) -> list[Shape] | None:
    """Return the shapes of the data at one rank, and for an Expand that of its result too."""
    values = [*data_inputs(node), *(node.outputs if node.op == "Expand" else ())]
    shapes = [value.shape for value in values if value.shape is not None]
    rank = max(map(len, shapes), default=0)
    return [(1,) * (rank - len(shape)) + shape for shape in shapes] if len(shapes) == len(values) else None


def _groupings(node: Node, shapes: list[Shape], acted: list[int], rank: int) -> Iterator[Groups]:
    """Drop axes of size 1 and then merge neighbours, the last ones first: a batch axis stays if it can."""
    every = range(len(shapes[0]))
    units = [axis for axis in every if axis not in acted and all(shape[axis] == 1 for shape in shapes)]
    dropped = units[::-1][: len(every) - rank]
    kept = [axis for axis in every if axis not in dropped]
    order = [axis for axis in permutation(node) or () if axis in kept] if node.op == "Transpose" else kept
    joints = [
        pair[1] for pair in pairwise(kept) if pair in pairwise(order) and _join(node, pair, shapes, acted)
    ]
    for joined in combinations(joints[::-1], len(kept) - rank):
        groups: Groups = []
        for axis in kept:
            if axis not in joined:
                groups.append([])
            groups[-1].append(axis)
        yield groups


def _join(node: Node, pair: tuple[int, int], shapes: list[Shape], acted: list[int]) -> bool:
    """Tell whether two axes are both reduced, or each operand has both in full or is broadcast along both."""
    if any(axis in acted for axis in pair):
        return node.op in REDUCTIONS and all(axis in acted for axis in pair)
    sizes = {tuple(shape[axis] for axis in pair) for shape in shapes}
    return len(sizes - {(1, 1)}) <= 1


def _staged(
    node: Node, data: list[Value], groups: Groups, acted: Sequence[int], merged: list[Shape], build: Builder
) -> list[Value] | None:
    places = {axis: place for place, group in enumerate(groups) for axis in group}
    if node.op == "Expand":
        factors = [size for size in expand_factors(*merged) if isinstance(size, int)]
        return [build.like(node, data[0], factors)] if len(factors) == len(groups) else None
    old = permutation(node) or () if node.op == "Transpose" else acted
    axes = list(dict.fromkeys(places[axis] for axis in old if axis in places))
    if node.op == "Transpose":
        return [build.transpose(data[0], axes)] if axes else None
    return build.along(node, [*data, *node.inputs[len(data) :]], axes)
