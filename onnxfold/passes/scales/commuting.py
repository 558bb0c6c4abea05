"""The operators that a scale and a shift can pass, in either direction."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxfold.ir import Array, Node, Shape, Value
from onnxfold.ir.dim import product
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops.accessors import is_padded, permutation
from onnxfold.ops.axes import acted_axes
from onnxfold.ops.traits import COPYING, EXTREMES, MEANS, RESHAPES
from onnxfold.passes.common.affine import Affine, affine_of

# These only move elements, so they are as safe in float16 as in any type.
MOVES = COPYING - {"Split"}
# Each of these commutes with a positive factor.
_RECTIFIERS = frozenset({"Relu", "LeakyRelu", "PRelu"})
COMMUTING = MOVES | EXTREMES | MEANS | _RECTIFIERS | {"ReduceSum", "Resize", "Upsample"}

_MAX_CHANNELS = 1 << 18
_MAX_PIECES = 24


def carried(node: Node, affine: Affine, forward: bool) -> Affine | None:
    """Return what does the same on the other side of the node: after it, or on its first input."""
    op = node.op
    if len(node.outputs) > 1 or not _commutes(node, affine):
        return None
    if affine.is_scalar or op in _RECTIFIERS:
        return affine
    before, after = node.inputs[0].shape, node.output.shape
    if before is None or after is None:
        return None
    if op == "Transpose" and (perm := permutation(node)) is not None:
        order = perm if forward else np.argsort(perm).tolist()
        return affine.mapped(lambda part: part[(None,) * (len(order) - part.ndim)].transpose(order))
    if op in RESHAPES:
        return _regrouped(affine, before, after) if forward else _regrouped(affine, after, before)
    if not (axes := acted_axes(node)):
        return None
    # Counted from the back, the earlier axes keep their place only while the rank stays.
    touched = axes if len(before) == len(after) else range(max(axes) + 1)
    return affine if affine.varying_axes.isdisjoint(axis - len(before) for axis in touched) else None


def _commutes(node: Node, affine: Affine) -> bool:
    op = node.op
    if op in MOVES:
        return True
    if op in _RECTIFIERS or op in EXTREMES:
        return bool((affine.scale > 0).all()) and not (op in _RECTIFIERS and affine.shifts)
    if op == "AveragePool":
        return not (affine.shifts and node.attr("count_include_pad") and is_padded(node))
    if op in ("Resize", "Upsample"):
        return bool(node.attr("coordinate_transformation_mode") != "tf_crop_and_resize")
    return op == "GlobalAveragePool" or not affine.shifts


def _regrouped(affine: Affine, source: Shape, target: Shape) -> Affine | None:
    """Find the axis of a reshaped tensor whose index decides the channel, such as heads within features."""
    axis = min(affine.varying_axes)
    vectors, count = affine.along(axis), source[axis]
    if vectors is None or not isinstance(count, int):
        return None
    stride = product(source[len(source) + axis + 1 :])
    for place in range(-1, -len(target) - 1, -1):
        size, step = target[place], product(target[len(target) + place + 1 :])
        if not isinstance(size, int) or not 1 < size <= _MAX_CHANNELS or step == 0:
            continue
        repeats = exact_div(stride, step)
        if isinstance(repeats, int) and repeats and size % (count * repeats) == 0:
            channels = np.arange(size) // repeats % count
            return _picked(vectors, channels).on_axis(place)
    return None


def _picked(vectors: Affine, channels: Array | slice) -> Affine:
    return vectors.mapped(lambda part: part[channels])


def pieces_of(node: Node, pieces: Sequence[Value]) -> tuple[int, list[int] | None]:
    """Return the negative axis of a Split or Concat, and its pieces' sizes if all are positive numbers."""
    shapes = [piece.shape for piece in pieces if piece.shape]
    if len(shapes) < len(pieces):
        return 0, None
    axis = node.attr("axis") % len(shapes[0]) - len(shapes[0])
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int) and size]
    return axis, sizes if len(sizes) == len(pieces) and sum(sizes) <= _MAX_CHANNELS else None


def is_wide(node: Node) -> bool:
    """Tell whether a Split or Concat has so many pieces that a search from each would take too long."""
    return len(node.inputs) + len(node.outputs) > _MAX_PIECES


def is_same_for_all_pieces(affine: Affine, node: Node) -> bool:
    """Tell whether it is constant along the axis of a Split or Concat."""
    rank = node.output.rank
    return node.attr("axis") % rank - rank not in affine.varying_axes if rank else affine.is_scalar


def cut(vectors: Affine, sizes: Sequence[int]) -> list[Affine]:
    ends = np.cumsum(sizes).tolist()
    return [_picked(vectors, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


def side_by_side(pieces: Sequence[Affine], sizes: Sequence[int]) -> Affine:
    """Undo `cut`."""
    pairs = list(zip(pieces, sizes, strict=True))
    return affine_of(*(np.concatenate([np.broadcast_to(p[i], size) for p, size in pairs]) for i in (0, 1)))
