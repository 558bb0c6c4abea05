"""How a tensor whose last axis holds the features is laid out for a 4-D Conv, and back."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxfold.infer.reshape_target import constant_target
from onnxfold.ir import Dim, Node, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.traits import DEQUANTIZE
from onnxfold.passes.common.matching import is_single
from onnxfold.passes.lower.common import Axes, arranged
from onnxfold.passes.lower.quantization import Granularity, grain_of
from onnxfold.passes.primitives.sizes import axis_size
from onnxfold.rewrite import Builder

_CONV_AXES: dict[int, Axes] = {
    1: (None, 0, None, None),
    2: (0, 1, None, None),
    3: (0, 2, None, 1),
    4: (0, 3, 1, 2),
}


def arranged_quantized(build: Builder, value: Value, axes: Axes, rank: int) -> Value:
    """Like `arranged`, but a DequantizeLinear stays last, beside the operator that it feeds."""
    dequantize = _movable_dequantize(value)
    grain = None if dequantize is None else grain_of(dequantize)
    if dequantize is None or not isinstance(grain, Granularity) or list(axes) == list(range(rank)):
        return arranged(build, value, axes, rank)
    if grain.axis is not None and grain.axis + rank not in axes:
        return arranged(build, value, axes, rank)
    levels = dequantize.inputs[0]
    quantize = levels.made_by("QuantizeLinear", "com.microsoft::QuantizeLinear")
    if quantize is not None and quantize.inputs[0].const is not None and grain_of(quantize) == grain:
        levels = _requantized(build, quantize, grain, arranged(build, quantize.inputs[0], axes, rank), axes)
    else:
        levels = arranged(build, levels, axes, rank)
    return _requantized(build, dequantize, grain, levels, axes)


def _movable_dequantize(value: Value) -> Node | None:
    node = value.made_by(*DEQUANTIZE)
    if node is None:
        return None
    # Runtimes move types like int4 and float8 only as constants.
    levels = node.inputs[0]
    source = levels.producer.inputs[0] if levels.producer and levels.made_by("QuantizeLinear") else levels
    return node if source.const is not None or levels.dtype in dtypes.ORDINARY else None


def _requantized(build: Builder, node: Node, grain: Granularity, x: Value, axes: Axes) -> Value:
    """Copy a Q or DQ for an input whose axes were arranged."""
    parameters: list[Value | None] = [value if value.name else None for value in node.inputs[1:]]
    if grain.axis is None:
        parameters = [part and arranged(build, part, [], part.rank or 0) for part in parameters]
        return build.like(node, x, *parameters, **({"block_size": None} if node.attr("block_size") else {}))
    rank = node.inputs[0].rank or 0
    if grain.block:
        parameters = [part and arranged(build, part, axes, rank) for part in parameters]
    return build.like(node, x, *parameters, axis=list(axes).index(grain.axis + rank))


@dataclass(frozen=True)
class Layout:
    """The features become the channels.

    Up to rank 4, the other axes become the batch, the height and the width. With `rows`, the
    tensor whose leading sizes they are, all of them are merged into the batch instead.
    """

    rank: int | None
    rows: Value | None = None
    nonempty: bool = False

    @staticmethod
    def of(x: Value, nonempty: bool) -> Layout:
        spatial = Layout(x.rank, None, nonempty)
        return spatial if x.rank is not None and x.rank <= 4 and spatial.convolves(x) else Layout(x.rank, x)

    def convolves(self, x: Value) -> bool:
        if self.rows is not None or self.nonempty:
            return True
        return x.shape is not None and all(map(is_nonzero, x.shape[1:-1]))

    def axis(self, axis: int) -> int | None:
        """Return where an axis goes; None if it is merged."""
        if self.rank is not None:
            axis = axis % self.rank - self.rank
        if axis == -1:
            return 1
        return None if self.rows or not self.rank else _CONV_AXES[self.rank].index(axis + self.rank)

    def takes(self, operand: Value) -> bool:
        """Tell whether the operand of an elementwise node can be brought into this layout."""
        if operand.shape is None or len(operand.shape) > (self.rank or 1):
            return False
        leading = operand.shape[:-1]
        return self.rows is None or all(size == 1 for size in leading) or leading == self._leading()

    def enter(self, build: Builder, value: Value) -> Value:
        """Bring a value into the layout. One of lower rank is aligned at the back, as in broadcasting."""
        rank = value.rank
        if rank == 0:
            return value
        if self.rows is None:
            assert rank is not None and self.rank is not None
            shift = self.rank - rank
            axes = [None if axis is None or axis < shift else axis - shift for axis in _CONV_AXES[self.rank]]
            return arranged_quantized(build, value, axes, rank)
        if value.shape is not None and all(size == 1 for size in value.shape[:-1]):
            return arranged_quantized(
                build, value, (None, len(value.shape) - 1, None, None), len(value.shape)
            )
        dequantize = _movable_dequantize(value)
        if dequantize is not None and not is_single(dequantize.inputs[1]):
            dequantize = None
        source = value if dequantize is None else dequantize.inputs[0]
        matrix = build.op("Flatten", source, axis=-1 if rank is None else rank - 1)
        view = build.unsqueeze(matrix, [2, 3])
        return view if dequantize is None else _requantized(build, dequantize, Granularity(), view, ())

    def leave(self, build: Builder, view: Value) -> Value:
        """Undo `enter`, for a value whose number of channels may have changed."""
        if self.rows is None:
            assert self.rank is not None
            return arranged(build, view, [_CONV_AXES[self.rank].index(axis) for axis in range(self.rank)], 4)
        leading = self._leading()
        if leading is not None and view.shape is not None:
            merged = (math.prod(leading), *view.shape[1:])
            if (target := constant_target(merged, (*leading, view.shape[1]))) is not None:
                return build.reshape(view, target)
        sizes = build.slice(build.op("Shape", self.rows), [0], [-1], [0])
        shape = build.concat([sizes, axis_size(build, view, 1)], 0)
        if build.opset >= 14:
            return build.op("Reshape", view, shape, allowzero=1)
        channels = view.shape[1:2] if view.shape else ()
        if leading is not None and not all(map(is_nonzero, (*leading[1:], *channels))):
            view = _emptied_like(build, view, shape, len(leading) + 1)
        return build.reshape(view, shape)

    def _leading(self) -> tuple[Dim, ...] | None:
        return None if self.rows is None or self.rows.shape is None else self.rows.shape[:-1]


def _emptied_like(build: Builder, view: Value, shape: Value, rank: int) -> Value:
    """Make each axis 0 where the shape has a 0, since a Reshape without `allowzero` copies that size."""
    build.context.note(
        "matmul-to-conv adds a Tile after each layer, only for the case of an empty axis; "
        "--opset 14 or fixed sizes would save it."
    )
    sizes = build.concat([shape, build.const([1] * (4 - rank))], 0) if rank < 4 else shape
    repeats = build.cast(build.cast(sizes, dtypes.BOOL), dtypes.INT64)
    return build.op("Tile", build.unsqueeze(view, range(4, rank)), repeats)
