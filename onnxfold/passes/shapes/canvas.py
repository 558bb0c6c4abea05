"""A tensor that is assigned to stretch by stretch along one axis, and joined only when all of it is read."""

from __future__ import annotations

from bisect import bisect_left, bisect_right

from onnxfold.ir import Value
from onnxfold.passes.shapes.assignments import trimmed
from onnxfold.rewrite import END, Builder
from onnxfold.tuples import NamedTuple


class _Stretch(NamedTuple):
    """The positions from `start` to `stop` come from a piece that was put at `origin`."""

    start: int
    stop: int
    piece: Value
    origin: int
    length: int  # Of the whole piece.


class Canvas:
    def __init__(self, base: Value, axis: int, build: Builder) -> None:
        self.base = base  # It holds whatever no stretch covers.
        self.joins = 0
        self._axis = axis
        self._size = (base.shape or ())[axis]
        self._build = build
        self._stretches: list[_Stretch] = []
        self._fits = True

    def write(self, start: int, stop: int, piece: Value, fits: bool) -> None:
        hit = self._overlap(start, stop)
        old = self._stretches[hit]
        head = [old[0]._replace(stop=start)] if old and old[0].start < start else []
        tail = [old[-1]._replace(start=stop)] if old and old[-1].stop > stop else []
        self._stretches[hit] = [*head, _Stretch(start, stop, piece, start, stop - start), *tail]
        self._fits &= fits

    def is_blank(self, start: int, stop: int) -> bool:
        hit = self._overlap(start, stop)
        return bool(hit.start == hit.stop)

    def read(self, start: int, stop: int) -> Value | None:
        """Stage these positions, if one piece holds them all."""
        first = self._overlap(start, stop).start
        for stretch in self._stretches[first : first + 1]:
            if stretch.start <= start and stop <= stretch.stop:
                return self._cut(stretch._replace(start=start, stop=stop))
        return None

    def join(self) -> Value | None:
        """Stage the whole tensor, which is the base from then on."""
        build, axis, parts, reached = self._build, self._axis, [], 0
        for stretch in self._stretches:
            if reached < stretch.start:
                parts.append(build.slice(self.base, [reached], [stretch.start], [axis]))
            parts.append(self._cut(stretch))
            reached = stretch.stop
        if reached != self._size:
            parts.append(build.slice(self.base, [reached], [END], [axis]))
        joined = build.concat(parts, axis)
        whole = joined if self._fits else trimmed(joined, self.base, axis, build)
        self.base, self._stretches, self._fits, self.joins = whole or joined, [], True, self.joins + 1
        return whole

    def _overlap(self, start: int, stop: int) -> slice:
        first = bisect_right(self._stretches, start, key=lambda stretch: stretch.stop)
        return slice(first, bisect_left(self._stretches, stop, first, key=lambda stretch: stretch.start))

    def _cut(self, stretch: _Stretch) -> Value:
        start, stop = stretch.start - stretch.origin, stretch.stop - stretch.origin
        if stop - start == stretch.length:
            return stretch.piece
        return self._build.slice(stretch.piece, [start], [stop], [self._axis])
