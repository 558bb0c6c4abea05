"""Gather and scatter within each item of a batch, where the indices reach the axis that holds it."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim import product
from onnxfold.ir.dim_math import exact_div
from onnxfold.passes.edit.dims.editor import BakedError, Editor, shape_of
from onnxfold.passes.edit.dims.places import Place, Places


def for_each_item(node: Node, places: Places, editor: Editor) -> Value | None:
    """Return the result of a Gather, GatherND or ScatterND; None if an item reads or writes another."""
    build, (data, indices, *updates) = editor.build, node.inputs
    if places.old > 1:
        first = _first_items_indices(node, places, editor)
        if first is None or any(places.get(value, Place(0))[:2] != (0, 1) for value in node.inputs):
            return None
        indices = first
    if node.attr("batch_dims"):
        raise BakedError("has the batch outside its batch_dims")
    items = places.in_front(data)
    if node.op == "GatherND" and (picked := _by_offsets(items, indices, places, editor)) is not None:
        return without_front(picked, node.output, places)
    if node.op != "Gather":
        numbered = _numbered(indices, places, editor)
        result = build.like(node, items, numbered, *map(places.in_front, updates))
        return without_front(result, node.output, places)
    rank, count = len(shape_of(data)), len(shape_of(indices))
    axis = node.attr("axis") % rank
    if indices not in places:
        return without_front(build.like(node, items, indices, axis=axis + 1), node.output, places)
    # GatherND indexes the first axes, so those before `axis` step behind the indices and come back.
    items = build.transpose(items, [0, axis + 1, *range(1, axis + 1), *range(axis + 2, rank + 1)])
    column = places.moved(indices, (*shape_of(indices), 1), places[indices])
    picked = build.op("GatherND", items, _numbered(column, places, editor))
    order = [
        0,
        *range(count + 1, count + axis + 1),
        *range(1, count + 1),
        *range(count + axis + 1, count + rank),
    ]
    return without_front(build.transpose(picked, order), node.output, places)


def without_front(result: Value, like: Value, places: Places) -> Value:
    """Merge the first axis of a result, which is the batch, into the shape that the source has."""
    shape = shape_of(like)
    if not shape:
        raise BakedError("drops the batch's axis, and leaves no other")
    item = (exact_div(shape[0], places.old) or 0, *shape[1:])
    return places.moved(places.put(result, (places.old, *item), Place(0)), shape, Place(0))


def _by_offsets(items: Value, indices: Value, places: Places, editor: Editor) -> Value | None:
    """Constant coordinates are offsets into each item, for a plain Gather."""
    coordinates, shape = indices.array, places.sizes(shape_of(items), Place(0))
    if coordinates is None:
        return None
    depth = coordinates.shape[-1]
    sizes = [size for size in shape[1 : depth + 1] if isinstance(size, int)]
    if len(sizes) < depth or (np.abs(coordinates + 0.5) > sizes).any():
        return None
    offsets = np.ravel_multi_index(tuple(np.moveaxis(coordinates, -1, 0)), sizes, mode="wrap")
    flat = editor.reshape(items, shape, (places.new, product(sizes), *shape[depth + 1 :]))
    return editor.build.op("Gather", flat, editor.build.const(offsets, dtypes.INT64), axis=1)


def _numbered(indices: Value, places: Places, editor: Editor) -> Value:
    """Give each item the indices, with its own number as their first coordinate."""
    build, shape = editor.build, shape_of(indices)
    if indices in places:
        each = build.cast(places.in_front(indices), dtypes.INT64)
    else:
        each = editor.expand(indices, [places.new, *[1] * len(shape)])
    numbers = build.unsqueeze(editor.arange(places.new), list(range(1, len(shape) + 1)))
    return build.concat([editor.expand(numbers, [1, *shape[:-1], 1]), each], len(shape))


def _first_items_indices(node: Node, places: Places, editor: Editor) -> Value | None:
    """Return one item's constant indices, if each item of the old batch has them, shifted to its rows."""
    indices, rows = node.inputs[1].array, exact_div(shape_of(node.inputs[0])[0], places.old)
    if indices is None or indices.shape[:1] != (places.old,) or not isinstance(rows, int):
        return None
    if node.op == "Gather":
        if node.attr("axis") % len(shape_of(node.inputs[0])):
            return None
        coordinates = indices[..., None]
    elif indices.ndim > 1:
        coordinates = indices
    else:
        return None
    own = coordinates.copy()
    own[..., 0] -= (rows * np.arange(places.old, dtype=own.dtype)).reshape(-1, *[1] * (own.ndim - 2))
    if (own != own[:1]).any() or (own[..., 0] < 0).any() or (own[..., 0] >= rows).any():
        return None
    return editor.build.const(indices[:1].copy())
