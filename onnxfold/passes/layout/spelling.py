"""Choose the one node that gives a tensor another shape on every run, empty ones included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

from onnxfold.infer import known_elements
from onnxfold.infer.reshape_target import constant_target
from onnxfold.ir import Node, Shape, Value
from onnxfold.ir.dim import product
from onnxfold.ir.dim_bounds import is_nonzero, zero_implies_zero
from onnxfold.passes.shapes.recipes import stage_dims
from onnxfold.rewrite import Builder

# A step stages one node. A route is planned first and staged later, since most plans are dropped.
Step: TypeAlias = Callable[[Value, Builder], Value]
Route: TypeAlias = list[Step]


def follow(route: Route, x: Value, build: Builder) -> Value:
    for step in route:
        x = step(x, build)
    return x


def reshape_route(source: Shape | None, wanted: Shape | None, like: Node | None = None) -> Route | None:
    """Plan a change of shape that computes no sizes. `like` is a node that gives `wanted` now."""
    if source is not None and wanted is not None:
        if source == wanted:
            return []
        if added := extra_ones(wanted, source):
            return [lambda x, build: build.unsqueeze(x, added)]
        if dropped := extra_ones(source, wanted):
            return [lambda x, build: build.squeeze(x, dropped)]
    if (target := constant_target(source, wanted)) is not None:
        return [lambda x, build: build.reshape(x, target)]
    if source is not None and wanted is not None and (axis := _flatten_axis(source, wanted)) is not None:
        return [lambda x, build: build.op("Flatten", x, axis=axis)]
    if like is not None and like.op == "Reshape" and _target_suits(like, source):
        given, allowzero = like.inputs[1], like.attributes.get("allowzero") or None
        return [lambda x, build: build.op("Reshape", x, given, allowzero=allowzero)]
    return None


def computed_target(source: Shape, wanted: Shape, opset: int) -> tuple[Shape, int | None] | None:
    """Return the dims and the `allowzero` with which a Reshape gives `wanted` on every run."""
    # Without `allowzero`, a size that comes out as 0 copies the input's.
    unsafe = [
        axis
        for axis, size in enumerate(wanted)
        if not (is_nonzero(size) or (axis < len(source) and zero_implies_zero(size, source[axis])))
    ]
    if not unsafe or opset >= 14:
        return wanted, 1 if unsafe else None
    if sum(not is_nonzero(size) for size in wanted) > 1:
        return None
    return tuple(-1 if axis in unsafe else size for axis, size in enumerate(wanted)), None


def measured_route(source: Shape, wanted: Shape, place: Node, budget: int, build: Builder) -> Route | None:
    """Plan a Reshape to a target that takes at most `budget` new nodes, which equal layers will share."""
    if (spelt := computed_target(source, wanted, build.opset)) is None:
        return None
    staged = len(build.staged)
    target = stage_dims(build, spelt[0], place)
    if target is None or len(build.staged) > staged + budget:
        return None
    return [lambda x, build: build.op("Reshape", x, target, allowzero=spelt[1])]


def extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """Return the axes of size 1 that `longer` has beyond `shorter`; None if they differ otherwise."""
    axes: list[int] = []
    for axis, size in enumerate(longer):
        matched = axis - len(axes)
        if matched >= len(shorter) or size != shorter[matched]:
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(longer) - len(axes) == len(shorter) else None


@lru_cache(maxsize=256)
def _flatten_axis(source: Shape, wanted: Shape) -> int | None:
    axes = range(len(source) + 1) if len(wanted) == 2 else ()
    return next((axis for axis in axes if (product(source[:axis]), product(source[axis:])) == wanted), None)


def _target_suits(reshape: Node, source: Shape | None) -> bool:
    """Tell whether a Reshape's target means the same for another input, whose sizes a 0 would copy."""
    if reshape.attributes.get("allowzero"):
        return True
    target, before = known_elements(reshape.inputs[1]), reshape.inputs[0].shape
    if target is None:
        return False
    for axis, size in enumerate(target):
        if is_nonzero(size) or (before is not None and axis >= len(before)):
            continue
        if before is None or source is None or axis >= len(source):
            return False
        copies = before[axis], source[axis]
        if copies[0] != copies[1] and not all(zero_implies_zero(size, copy) for copy in copies):
            return False
    return True


def spelt_alike(reduction: Node, axes: list[int], build: Builder) -> list[int]:
    """Write the last axis as -1, by which runtimes recognise a spelt-out norm, where that adds no risk."""
    is_last = [axis + 1 for axis in axes] == [reduction.inputs[0].rank]
    was_negative = min(reduction.ints("axes", 1) or [0]) < 0
    return (
        [-1] if is_last and (was_negative or not build.target.has_quirk("reduce-empty-from-back")) else axes
    )


def reshaped_constant(value: Value, shape: Sequence[int], build: Builder) -> Value:
    if value.shape == tuple(shape):
        return value
    return build.derive(lambda array: array.reshape(shape), value, shape=shape)
