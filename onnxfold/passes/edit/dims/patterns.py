"""Continue a constant along axes that grow: a fill, a ramp of positions, a grid or a triangular mask."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import permutations

import numpy as np

from onnxfold.ir import Array, Dim, Value, dtypes
from onnxfold.passes.edit.dims.editor import Editor
from onnxfold.passes.edit.dims.extents import Extent

Wanted = Mapping[int, Extent]  # By axis.


class Patterns:
    """Only what fits every element exactly is continued. `is_plain` stays set while all was a fill."""

    def __init__(self, editor: Editor, are_angles: bool) -> None:
        self._editor, self._build = editor, editor.build
        self._are_angles = are_angles
        self.is_plain = True

    def continued(self, array: Array, wanted: Wanted) -> Value | None:
        first = array[_at(array, dict.fromkeys(wanted, 0))]
        if _same(first, array):
            repeats = [wanted[axis].new if axis in wanted else 1 for axis in range(array.ndim)]
            return self._editor.expand(self._build.const(first.copy()), repeats)
        self.is_plain = False
        for axis, extent in wanted.items():
            if extent.pieces or extent.factors:
                sizes = [part.old for part in extent.pieces or extent.factors]
                known = [size for size in sizes if isinstance(size, int)]
                cut = self._by_pieces if extent.pieces else self._by_factors
                return cut(array, wanted, axis, known) if known == sizes else None
        return self._ramp(array, first, wanted) or self._triangle(array, wanted)

    def _by_pieces(self, array: Array, wanted: Wanted, axis: int, sizes: list[int]) -> Value | None:
        others = {other: extent for other, extent in wanted.items() if other != axis}
        pieces = wanted[axis].pieces
        parts = np.split(array, np.cumsum(sizes)[:-1], axis)
        # One element shows no slope, so it is continued only beside pieces that have none.
        if any(piece.moves and _has_unit(piece) for piece in pieces) and not all(
            _same(part.take([0], axis), part) for part in parts
        ):
            return None
        values = [
            self.continued(part, {**others, axis: piece} if piece.moves else others)
            for part, piece in zip(parts, pieces, strict=True)
        ]
        found = [value for value in values if value is not None]
        return self._build.concat(found, axis) if len(found) == len(values) else None

    def _by_factors(self, array: Array, wanted: Wanted, axis: int, sizes: list[int]) -> Value | None:
        factors = wanted[axis].factors
        inner = {a + (len(sizes) - 1) * (a > axis): extent for a, extent in wanted.items() if a != axis}
        inner |= {axis + place: factor for place, factor in enumerate(factors) if factor.moves}
        found = self.continued(array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :]), inner)
        if found is None:  # Such as a count through all the positions.
            return self.continued(array, {**wanted, axis: wanted[axis]._replace(factors=())})
        return self._editor.reshape(found, (), _new_shape(array, wanted))

    def _ramp(self, array: Array, first: Array, wanted: Wanted) -> Value | None:
        if array.dtype.kind not in "if" or not np.isfinite(array).all():
            return None
        origin = dict.fromkeys(wanted, 0)
        if any(array.shape[axis] < 2 for axis in wanted):
            return None
        slopes = {axis: array[_at(array, origin | {axis: 1})] - first for axis in wanted}
        # A step that is a fraction, or a count down to 0, has the old size baked into it.
        if not self._are_angles and any((slope != np.rint(slope)).any() for slope in slopes.values()):
            return None
        if first.any() and (self._are_angles or any((slope < 0).any() for slope in slopes.values())):
            return None
        for outer, inner in permutations(slopes, 2):  # So has a count through the rows of a grid.
            if ((slopes[inner] != 0) & (slopes[outer] == slopes[inner] * array.shape[inner])).any():
                return None
        expected = first
        for axis, slope in slopes.items():
            expected = expected + _counts(array, axis).astype(array.dtype) * slope
        if not _same(expected, array):
            return None
        build = self._build
        result = build.const(first.copy())
        for axis, slope in slopes.items():
            counts = build.cast(self._positions(array, axis, wanted[axis].new), result.dtype)
            result = build.op("Add", result, build.op("Mul", counts, slope))
        return result

    def _triangle(self, array: Array, wanted: Wanted) -> Value | None:
        if len(wanted) != 2:
            return None
        (rows, height), (columns, width) = sorted(wanted.items())
        if array.shape[rows] != array.shape[columns] or array.shape[rows] < 2:
            return None
        last = array.shape[rows] - 1
        below, above = (array[_at(array, {rows: i, columns: last - i})] for i in (last, 0))
        for shift in (1, 0):
            if _same(np.where(_counts(array, columns) < _counts(array, rows) + shift, below, above), array):
                build = self._build
                limits = build.op("Add", self._positions(array, rows, height.new), build.const(shift))
                is_below = build.op("Less", self._positions(array, columns, width.new), limits)
                dtype = dtypes.from_numpy(array.dtype)
                carrier = dtypes.INT32 if dtype == dtypes.BOOL else dtype  # Where has no kernel for bool.
                sides = [build.const(side.copy(), carrier) for side in (below, above)]
                return build.cast(build.op("Where", is_below, *sides), dtype)
        return None

    def _positions(self, array: Array, axis: int, size: Dim) -> Value:
        return self._build.unsqueeze(self._editor.arange(size), [a for a in range(array.ndim) if a != axis])


def _has_unit(extent: Extent) -> bool:
    return any(factor.moves and factor.old == 1 for factor in extent.factors or (extent,))


def _new_shape(array: Array, wanted: Wanted) -> tuple[Dim, ...]:
    return tuple(wanted[axis].new if axis in wanted else size for axis, size in enumerate(array.shape))


def _at(array: Array, places: Mapping[int, int]) -> tuple[slice, ...]:
    return tuple(slice(places[a], places[a] + 1) if a in places else slice(None) for a in range(array.ndim))


def _counts(array: Array, axis: int) -> Array:
    return np.arange(array.shape[axis]).reshape([-1 if other == axis else 1 for other in range(array.ndim)])


def _same(pattern: Array, array: Array) -> bool:
    return np.array_equal(np.broadcast_to(pattern, array.shape), array, equal_nan=array.dtype.kind == "f")
