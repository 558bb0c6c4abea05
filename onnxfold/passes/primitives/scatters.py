"""Scatters as each other, or as a Gather from the data joined with the updates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.accessors import axis_of
from onnxfold.passes.common.integer_bounds import integer_bounds
from onnxfold.passes.primitives.progressions import positions
from onnxfold.passes.primitives.sizes import along, axis_size, grouped, shape_of, shaped, shaped_like
from onnxfold.passes.primitives.speller import NoSpellingError, Speller, known_rank
from onnxfold.passes.primitives.writes import REDUCTIONS, Writes, at_computed_places, at_constant_places
from onnxfold.passes.shapes.index_grids import coordinates_of
from onnxfold.rewrite import Builder

_MAX_TABLE = 2**24  # Entries of a constant table of sources.


def spell_scatter(node: Node, speller: Speller) -> Value:
    known_rank(*node.inputs)
    reduction = node.attr("reduction", "none")
    if reduction != "none" and (reduction not in REDUCTIONS or node.inputs[0].dtype == dtypes.STRING):
        raise NoSpellingError(f"its reduction {reduction!r} has no spelling")
    spell = _of_rows if node.op == "ScatterND" else _of_elements
    return spell(node, speller, reduction)


def spell_tensor_scatter(node: Node, speller: Speller) -> Value:
    """Each sample's update goes to a run of places that starts at its write index."""
    build, (cache, update), starts = speller.build, node.inputs[:2], node.input(2)
    known_rank(cache, update)
    if not (axis := axis_of(node)):
        raise NoSpellingError("its axis is not valid")
    rank, size = cache.rank or 0, axis_size(build, cache, axis)
    places = along(build, positions(speller, axis_size(build, update, axis)), axis, rank)
    if starts is not None:
        places = speller.op("Add", places, along(build, starts, 0, rank))
    if node.attr("mode") == "circular":
        places = speller.sub(places, speller.op("Mul", speller.op("Div", places, size), size))
    places = build.op("Expand", places, _shape(build, update))
    return speller.first(
        lambda: build.op("ScatterElements", cache, places, update, axis=axis),
        lambda: at_computed_places(speller, Writes(cache, axis, places, update, "none")),
    )


def _of_rows(node: Node, speller: Speller, reduction: str) -> Value:
    build, (data, indices, updates) = speller.build, node.inputs
    *listed, depth = indices.shape or (None,)
    if not isinstance(depth, int) or not 0 < depth <= (data.rank or 0):
        raise NoSpellingError("the length of its index tuples is not known")

    def rows(x: Value, leading: int) -> Value:
        return grouped(build, x, [range(leading), range(leading, x.rank or 0)])

    def by_table() -> Value | None:
        places = _flat_places(None if indices.array is None else np.moveaxis(indices.array, -1, 0), data)
        if places is None:
            return None
        result = at_constant_places(
            speller, rows(data, depth), 0, places, rows(updates, len(listed)), reduction
        )
        return shaped_like(build, result, data)

    def flat_writes() -> Writes:
        tuples = rows(speller.cast(indices, dtypes.INT64), len(listed))
        place = None
        for axis in range(depth):
            size = axis_size(build, data, axis)
            column = build.slice(tuples, [axis], [axis + 1], [1]) if depth > 1 else tuples
            column = _from_front(speller, column, size, indices)
            place = column if place is None else speller.op("Add", speller.op("Mul", place, size), column)
        assert place is not None
        return Writes(rows(data, depth), 0, place, rows(updates, len(listed)), reduction)

    def by_elements(op: str) -> Value:
        writes = flat_writes()
        spread = build.op("Expand", writes.places, _shape(build, writes.updates))
        return shaped_like(build, _scatter(build, op, writes.data, spread, writes.updates, reduction), data)

    return speller.first(
        lambda: _by_grid(node, speller, reduction),
        by_table,
        lambda: by_elements("ScatterElements" if build.opset >= 11 else "Scatter"),
        lambda: shaped_like(build, at_computed_places(speller, flat_writes()), data),
    )


def _of_elements(node: Node, speller: Speller, reduction: str) -> Value:
    build, (data, indices, updates) = speller.build, node.inputs
    axis, rank = axis_of(node), data.rank or 0
    if axis is None or indices.rank != rank:
        raise NoSpellingError("its axis or the rank of its indices is not valid")

    def by_table() -> Value | None:
        if (given := indices.array) is None:
            return None
        others = [other for other in range(rank) if other != axis]
        line = given[tuple(slice(None) if each == axis else slice(1) for each in range(rank))]
        is_whole = all((data.shape or ())[other] == given.shape[other] for other in others)
        if given.size and is_whole and (given == line).all():
            places = _flat_places([line], data, axis)
            return (
                None
                if places is None
                else at_constant_places(speller, data, axis, places, updates, reduction)
            )
        coordinates = np.indices(given.shape)
        coordinates[axis] = given
        if (places := _flat_places(coordinates, data)) is None:
            return None
        flat_data, flat_updates = (grouped(build, x, [range(rank)]) for x in (data, updates))
        return shaped_like(
            build, at_constant_places(speller, flat_data, 0, places, flat_updates, reduction), data
        )

    def by_rows() -> Value:
        shape, columns = _shape(build, indices), []
        for each in range(rank):
            column = speller.cast(indices, dtypes.INT64)
            if each != axis:
                line = along(build, positions(speller, axis_size(build, indices, each)), each, rank)
                column = build.op("Expand", line, shape)
            columns.append(build.unsqueeze(column, [rank]))
        return _scatter(build, "ScatterND", data, build.concat(columns, rank), updates, reduction)

    def by_search() -> Value:
        size = axis_size(build, data, axis)
        places = _from_front(speller, speller.cast(indices, dtypes.INT64), size, indices)
        return at_computed_places(speller, _padded(speller, Writes(data, axis, places, updates, reduction)))

    return speller.first(by_table, by_rows, by_search)


def _shape(build: Builder, x: Value) -> Value:
    return shape_of(build, [[(x, axis)] for axis in range(x.rank or 0)])


def _scatter(build: Builder, op: str, data: Value, indices: Value, updates: Value, reduction: str) -> Value:
    if reduction == "none":
        return build.op(op, data, indices, updates)
    if build.opset < (16 if reduction in ("add", "mul") else 18):
        raise NoSpellingError(f"opset {build.opset} has no reduction {reduction!r}")
    return build.op(op, data, indices, updates, reduction=reduction)


def _from_front(speller: Speller, index: Value, size: Value, source: Value) -> Value:
    if integer_bounds(source).low >= 0:
        return index
    return speller.op("Add", index, speller.op("Mul", speller.is_negative(index), size))


def _padded(speller: Speller, writes: Writes) -> Writes:
    """Indices may be shorter than the data on its other axes. Fill them up with a place that is none."""
    build, (data, axis, places, updates, _) = speller.build, writes
    rank = data.rank or 0
    short = [i for i in range(rank) if i != axis and (data.shape or ())[i] != (places.shape or ())[i]]
    if not short:
        return writes
    if build.opset < 11:
        raise NoSpellingError("its indices may be shorter than its data, which needs the Pad of opset 11")
    gaps = [
        speller.sub(axis_size(build, data, i), axis_size(build, places, i))
        if i in short
        else build.const([0])
        for i in range(rank)
    ]
    amounts = build.concat([build.const([0] * rank), *gaps], 0)
    return writes._replace(
        places=build.op("Pad", places, amounts, build.const(-1)), updates=build.op("Pad", updates, amounts)
    )


def _flat_places(coordinates: Sequence[Array] | Array | None, data: Value, first: int = 0) -> Array | None:
    """Number the positions that constant coordinates name, on the axes of the data from `first` on."""
    if coordinates is None:
        return None
    shape = (data.shape or ())[first : first + len(coordinates)]
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape) or not 0 < math.prod(sizes) <= _MAX_TABLE:
        return None
    pairs = list(zip(coordinates, sizes, strict=True))
    if any(((index < -size) | (index >= size)).any() for index, size in pairs):
        raise NoSpellingError("its indices are out of range")
    return np.reshape(np.ravel_multi_index([index % size for index, size in pairs], sizes), -1)


def _by_grid(node: Node, speller: Speller, reduction: str) -> Value | None:
    """Spell `x[a::b, c::d] = u` one axis at a time. The axes that it covers in full may be dynamic."""
    build, (data, indices, updates) = speller.build, node.inputs
    grids, shape = coordinates_of(indices), data.shape or ()
    if not grids:
        return None
    counting = [index for index, size in enumerate(grids[0].shape) if size != 1]
    moving = [[index for index, step in enumerate(grid.steps) if step != 0] for grid in grids]
    if any(len(each) > 1 for each in moving) or [index for each in moving for index in each] != counting:
        return None
    cuts: dict[int, Array] = {}
    for axis, (grid, each) in enumerate(zip(grids, moving, strict=True)):
        step, length = (grid.steps[each[0]], grid.shape[each[0]]) if each else (1, 1)
        if (grid.start, step, length) == (0, 1, shape[axis]):
            continue
        if not (isinstance(grid.start, int) and isinstance(step, int) and isinstance(length, int)):
            return None
        line = grid.start + step * np.arange(length) if length <= _MAX_TABLE else None
        if line is None or (places := _flat_places([line], data, axis)) is None:
            return None
        cuts[axis] = places
    if len(cuts) > 1 and any(len(np.unique(places)) < len(places) for places in cuts.values()):
        return None
    cuts = cuts or {0: np.arange(shape[0])} if isinstance(shape[0], int) else cuts

    def assigned(x: Value, axes: list[int]) -> Value:
        axis, *rest = axes
        inner = build.op("Gather", x, cuts[axis], axis=axis)
        if rest:
            return at_constant_places(speller, x, axis, cuts[axis], assigned(inner, rest), "none")
        box = shaped(build, updates, [[(inner, each)] for each in range(len(shape))])
        return at_constant_places(speller, x, axis, cuts[axis], box, reduction)

    return assigned(data, list(cuts)) if cuts else None
