"""Spell out the broadcasts that Attention and RotaryEmbedding lack, where sizes are not proved equal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxfold.ir import Dim, Value
from onnxfold.rewrite import Builder


class Extent(NamedTuple):
    """One axis of an operand, counted from the front."""

    value: Value
    axis: int
    size: Dim


class Enlarger:
    """Stages each target shape once, so that it counts once against a fusion."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._shapes: dict[tuple[Extent, int], Value] = {}

    def enlarged(self, own: Extent, full: Dim, operands: Sequence[Extent]) -> Value:
        """Stage a value with its axis broadcast against those of the operands, which gives `full`."""
        x = own.value
        if own.size == full:
            return x
        others = {other.size: other for other in operands if other.size not in (1, own.size)}
        for other in [others[full]] if full in others else others.values():
            x = self._build.op("Expand", x, self._shape(other, (own.value.rank or 0) - own.axis - 1))
        return x

    def _shape(self, extent: Extent, ones: int) -> Value:
        build = self._build
        if isinstance(extent.size, int):
            return build.const([extent.size, *[1] * ones])
        if (extent, ones) not in self._shapes:
            size = build.op("Shape", extent.value, start=extent.axis or None, end=extent.axis + 1)
            self._shapes[extent, ones] = build.concat([size, build.const([1] * ones)], 0)
        return self._shapes[extent, ones]
