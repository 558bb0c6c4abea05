"""The axes along which a node works, and how to make it work along others.

Along any other axis, each slice of the results depends on the same slice of the data alone. So that axis may
be cut, joined, merged or moved around the node, unless it `has_wide_parameters`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.accessors import from_front, given_axes
from onnxfold.ops.traits import (
    ARG_REDUCTIONS,
    BROADCASTING,
    ELEMENTWISE,
    GLOBAL_POOLS,
    LAYER_NORMS,
    POOLS,
    REDUCTIONS,
    SOFTMAXES,
    named,
)
from onnxfold.tuples import NamedTuple

_AXIS_ATTRIBUTE = ARG_REDUCTIONS | LAYER_NORMS | SOFTMAXES | named("Concat Gather LpNormalization Split")
# The input that lists the axes, unless the opset has an attribute `axes`.
_AXES_INPUT = dict.fromkeys(REDUCTIONS, 1) | {"CumSum": 1, "Pad": 3, "Slice": 3}
# They say which axes they work along, so that `with_axes` can change those.
ALONG_AXES = _AXIS_ATTRIBUTE | _AXES_INPUT.keys() | {"Tile"}


class Spelling(NamedTuple):
    """What to change in a copy of a node: attributes by name, and constant inputs by position."""

    attributes: dict[str, int | list[int]]
    inputs: dict[int, Array]


def data_inputs(node: Node) -> list[Value]:
    """Return the leading inputs that are laid out like the result, unlike bounds, indices and axes."""
    return node.inputs if node.op in BROADCASTING or node.op in ("Concat", "PRelu") else node.inputs[:1]


def acts_on_trailing_axes(node: Node) -> bool:
    """Tell whether a node takes all axes from its `axis` on as one."""
    return node.op in LAYER_NORMS or (node.op in SOFTMAXES and node.version < 13)


def has_wide_parameters(node: Node) -> bool:
    """Tell whether a norm's scale or bias may reach beyond its axes, which ties it to the others as well."""
    count = len(acted_axes(node) or ())
    return node.op in LAYER_NORMS and any(v.rank is None or v.rank > count for v in node.inputs[1:] if v.name)


def acted_axes(node: Node) -> list[int] | None:
    """Return the axes of the data along which a node mixes, moves or drops elements; None if not known.

    They are in the node's own order. They count from the front, but stay as written if the rank is not known.
    """
    if node.op in ELEMENTWISE or node.op == "PRelu":
        return []
    rank = node.inputs[0].rank if node.inputs else None
    axes = _written_axes(node, rank)
    if not axes or rank is None:
        return axes or None
    return from_front(axes, rank)


def _written_axes(node: Node, rank: int | None) -> list[int] | None:
    op, every = node.op, list(range(rank or 0))
    if op in POOLS or op in GLOBAL_POOLS:
        return None if any(value.name for value in node.outputs[1:]) else every[2:]  # Indices count them all.
    if op in _AXIS_ATTRIBUTE:
        axis: int = node.attr("axis")
        return list(range(axis, 0 if axis < 0 else len(every))) if acts_on_trailing_axes(node) else [axis]
    if _has_numbers_for_every_axis(node):
        numbers = node.ints("pads", 1)
        return every if numbers and len(numbers) == len(every) * (2 if op == "Pad" else 1) else None
    if op in REDUCTIONS:
        axes = given_axes(node)
        return every if axes == [] else axes
    axes = node.ints("axes", _AXES_INPUT[op]) if op in _AXES_INPUT else None
    if op == "Slice" and axes == []:
        count = (len(node.attr("starts")),) if node.version < 10 else node.inputs[1].static_shape
        return list(range(count[0])) if count else None
    return axes


def _has_numbers_for_every_axis(node: Node) -> bool:
    return node.op == "Tile" or (node.op == "Pad" and node.input(3) is None)


def with_axes(node: Node, axes: Sequence[int]) -> Spelling:
    """Spell a node of `ALONG_AXES` that does along `axes[i]` what it now does along `acted_axes(node)[i]`.

    Trailing axes must stay trailing and in order. Where a node acts on every axis, the rank must stay.
    """
    if node.op in _AXIS_ATTRIBUTE:
        return Spelling({"axis": axes[0]}, {})
    name, index, numbers = "axes", _AXES_INPUT.get(node.op, 1), list(axes)
    if _has_numbers_for_every_axis(node):
        given, order = node.ints("pads", 1) or [], np.argsort([axis % len(axes) for axis in axes])
        name, index, numbers = "pads", 1, np.reshape(given, (-1, len(axes)))[:, order].ravel().tolist()
    if node.operator.schema and name in node.operator.schema.attributes:
        return Spelling({name: numbers}, {})
    # A Slice's axes must have the type of its starts.
    dtype = (node.input(3) or node.inputs[1]).dtype if node.op in ("CumSum", "Slice") else dtypes.INT64
    return Spelling(
        {}, {index: np.array(numbers[0] if node.op == "CumSum" else numbers, dtypes.to_numpy(dtype))}
    )
