"""The builder that rules get: staging, plus operators whose spelling depends on the opset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxfold.infer.reshape_target import constant_target
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.axes import with_axes
from onnxfold.ops.traits import AXES_INPUT_SINCE
from onnxfold.rewrite.stage import Operand, Stage

END = int(np.iinfo(np.int64).max)  # A Slice's end that means "all the rest".


class Builder(Stage):
    """Each method returns its input unchanged where the operator would plainly do nothing."""

    def cast(self, x: Value, dtype: int) -> Value:
        return x if x.dtype == dtype else self.op("Cast", x, to=dtype)

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        return x if list(perm) == sorted(perm) else self.op("Transpose", x, perm=perm)

    def reshape(self, x: Value, shape: Value | Sequence[int]) -> Value:
        """Reshape, where 0 copies the input's dim and -1 takes the rest."""
        return self.op("Reshape", x, shape)

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self._with_axes("Squeeze", x, self._axes(axes, x.rank)) if axes else x

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        """For several axes, this is a Reshape where a constant target does it and some runtime needs that."""
        rank = None if x.rank is None else x.rank + len(axes)
        if len(axes) > 1 and x.shape is not None and x.const is None and self.target.avoids("unsqueeze-axes"):
            shape = list(x.shape)
            for axis in sorted(self._axes(axes, rank)):
                shape.insert(axis, 1)
            if (target := constant_target(x.shape, tuple(shape))) is not None:
                return self.reshape(x, target)
        return self._with_axes("Unsqueeze", x, self._axes(axes, rank)) if axes else x

    def reduce(self, op: str, x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
        """Reduce over these axes; over all if there are none."""
        return self._with_axes(op, x, self._axes(axes, x.rank), keepdims=int(keepdims))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.op("Concat", *parts, axis=self._axes([axis], parts[0].rank)[0])

    def split(self, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
        if len(sizes) == 1:
            return [x]
        (axis,) = self._axes([axis], x.rank)
        if self.opset < 13:
            return self.ops("Split", x, outputs=len(sizes), axis=axis, split=sizes)
        return self.ops("Split", x, list(sizes), outputs=len(sizes), axis=axis)

    def slice(
        self,
        x: Value,
        starts: Sequence[int],
        ends: Sequence[int],
        axes: Sequence[int],
        steps: Sequence[int] = (),
    ) -> Value:
        """Slice. Steps other than 1 need opset 10."""
        axes = self._axes(axes, x.rank)
        strided = any(step != 1 for step in steps)
        if self.opset >= 10:
            return self.op("Slice", x, list(starts), list(ends), axes, list(steps) if strided else None)
        if strided:
            raise ValueError("Slice has no steps before opset 10")
        return self.op("Slice", x, starts=starts, ends=ends, axes=axes)

    def clip(self, x: Value, low: float | None, high: float | None) -> Value:
        """Clip to scalar bounds, which before opset 11 are float32 attributes."""
        if self.opset < 11:
            bounds = {"min": low, "max": high}
            return self.op("Clip", x, **{name: float(v) for name, v in bounds.items() if v is not None})
        return self.op("Clip", x, *[None if v is None else self.const(v, x.dtype) for v in (low, high)])

    def clip_as_floats(self, x: Value, low: float, high: float) -> Value | None:
        """Clip integers in float32, unless that lacks some of those between the bounds."""
        if max(abs(low), abs(high)) > dtypes.EXACT_IN_FLOAT:
            return None
        return self.cast(self.clip(self.cast(x, dtypes.FLOAT), low, high), x.dtype)

    def pad(self, x: Value, amounts: Sequence[int], fill: float = 0, like: Node | None = None) -> Value:
        """Add amounts before each axis and then after each: of `fill`, or in the way of the Pad `like`."""
        if self.opset < 11:
            return (
                self.like(like, x, pads=amounts)
                if like
                else self.op("Pad", x, pads=amounts, value=float(fill))
            )
        if like:
            return self.like(like, x, amounts, like.input(2))
        return self.op("Pad", x, amounts, self.const(fill, x.dtype))

    def along(
        self, node: Node, inputs: Sequence[Operand], axes: Sequence[int], **attributes: int
    ) -> list[Value]:
        """Stage a copy of a node that works along these axes in place of its `acted_axes`, if it has any."""
        if not axes:
            return self.like_all(node, *inputs, **attributes)
        spelling = with_axes(node, axes)
        operands = dict(enumerate(inputs)) | spelling.inputs
        listed = map(operands.get, range(max(operands) + 1))
        changes: dict[str, Any] = spelling.attributes | attributes
        return self.like_all(node, *listed, **changes)

    def _with_axes(self, op: str, x: Value, axes: list[int], **attributes: int) -> Value:
        if self.opset < AXES_INPUT_SINCE[op]:
            return self.op(op, x, axes=axes or None, **attributes)
        return self.op(op, x, axes or None, **attributes)

    def _axes(self, axes: Sequence[int], rank: int | None) -> list[int]:
        """Count axes from the front where the rank is known, as opsets before 11 demand."""
        if rank is None and self.opset < 11 and any(axis < 0 for axis in axes):
            raise ValueError("negative axes need opset 11 or a known rank")
        return [axis + rank if axis < 0 and rank is not None else axis for axis in axes]
