"""Sizes as tensors, and changes of shape that hold for dynamic and empty axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from onnxfold.ir import Dim, Value
from onnxfold.ir.dim import product
from onnxfold.passes.convert.adapter import reshape_literally
from onnxfold.passes.layout.spelling import follow, reshape_route
from onnxfold.rewrite import Builder

# A size: the product of these axes of these tensors.
Extent: TypeAlias = Sequence[tuple[Value, int]]


def axis_size(build: Builder, value: Value, axis: int) -> Value:
    """Return the size of an axis, as a tensor of shape [1]."""
    size = None if value.shape is None else value.shape[axis]
    if isinstance(size, int):
        return build.const([size])
    return build.op("Gather", build.op("Shape", value), [axis])


def dim_of(extent: Extent) -> Dim:
    return product((value.shape or ())[axis] for value, axis in extent)


def size_of(build: Builder, extent: Extent) -> Value:
    if isinstance(size := dim_of(extent), int):
        return build.const([size])
    return reduce(lambda a, b: build.op("Mul", a, b), [axis_size(build, *place) for place in extent])


def shape_of(build: Builder, extents: Sequence[Extent]) -> Value:
    dims = [dim for extent in extents if isinstance(dim := dim_of(extent), int)]
    if len(dims) == len(extents):
        return build.const(dims)
    return build.concat([size_of(build, extent) for extent in extents], 0)


def shaped(build: Builder, x: Value, extents: Sequence[Extent]) -> Value:
    """Reshape, with a constant target where one serves."""
    route = reshape_route(x.shape, tuple(map(dim_of, extents)))
    return reshape_literally(build, x, shape_of(build, extents)) if route is None else follow(route, x, build)


def grouped(build: Builder, x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """Put the axes in the order of the groups, and make one axis of each group."""
    moved = build.transpose(x, [axis for group in groups for axis in group])
    return shaped(build, moved, [[(x, axis) for axis in group] for group in groups])


def shaped_like(build: Builder, x: Value, like: Value) -> Value:
    return shaped(build, x, [[(like, axis)] for axis in range(like.rank or 0)])


def along(build: Builder, line: Value, axis: int, rank: int) -> Value:
    """Lay a 1-D tensor along one axis of a tensor that it is to broadcast with."""
    return build.unsqueeze(line, range(1, rank - axis))
