"""Weights in 16 or 8 bits behind Cast and Mul. A runtime folds those at load, and not a DequantizeLinear."""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import cached_property

import numpy as np

from onnxfold.ir import Array, Value, dtypes
from onnxfold.passes.precision.quantize.form import Form
from onnxfold.passes.precision.quantize.integers import LARGEST, block_scales, in_blocks
from onnxfold.passes.precision.quantize.layers import Layer, Read

_LARGE_TABLE = 1 << 18  # Elements. Only the rows that a run looks up are expanded, which saves memory too.
_SMALLEST_PEAK = 2.0**-10  # Of a weight whose numbers float16 still holds well.
_BLOCKS = (32, 24, 36, 40, 48, 28, 20, 16, 18, 64)
_FEWEST_FOR_BLOCKS = 8192  # Elements.
_SHORTEST_ROW = 16
_FEWEST_PER_FACTOR = 64  # Elements for each float32 of a balance.


def is_expanded_whole(layer: Layer) -> bool:
    return layer.tensor.size < _LARGE_TABLE or not all(read.is_lookup for read in layer.reads())


def _takes_rows(read: Read) -> bool:
    """Whether the weight meets the last axis of an activation. Scaling an image's channels is not cheap."""
    return read.is_product and read.node.op != "Conv" and not read.node.attr("transA")


class _Storage(Form):
    _whole: Value | None = None

    @abstractmethod
    def expanded(self, rows: Value | None) -> Value:
        """Stage the float32 weight, or those of its rows."""

    def looks_up(self) -> bool:
        return self.layer.tensor.size >= _LARGE_TABLE

    def first_input(self, read: Read) -> Value:
        return read.node.inputs[0]

    def write(self, read: Read) -> list[Value]:
        build, node = self.build, read.node
        if read.is_lookup and self.looks_up():
            return [self.expanded(node.inputs[1])]
        if self.recipe.switched:
            weight = self.expanded(None)
        else:
            with build.inside(build.model.graph):
                weight = self._whole = self._whole or self.expanded(None)
        inputs = [self.first_input(read), *node.inputs[1:]]
        inputs[read.position] = build.transpose(weight, (1, 0)) if read.transposed else weight
        return build.like_all(node, *inputs)

    def widened(self, stored: Value, rows: Value | None) -> Value:
        return self.build.cast(
            stored if rows is None else self.build.op("Gather", stored, rows), dtypes.FLOAT
        )


class Float16Storage(_Storage):
    name = "float16-storage"

    def fits(self) -> bool:
        return self.layer.tensor.dtype == dtypes.FLOAT and self.layer.tensor.max_abs >= _SMALLEST_PEAK

    @cached_property
    def _halves(self) -> Value:
        return self.stored(dtypes.FLOAT16, self.shape, lambda weight: weight)

    def expanded(self, rows: Value | None) -> Value:
        return self.widened(self._halves, rows)


class Int8Storage(_Storage):
    """Each channel has a scale, and in a large weight so has each block of about 32 elements.

    In a lean recipe, a weight that is expanded at load has no blocks, and the activations take its balance.
    """

    name = "int8-storage"

    def fits(self) -> bool:
        return self.build.opset >= 7 and len(self.shape) > 1  # Mul broadcasts.

    def looks_up(self) -> bool:
        return super().looks_up() and not self._by_columns

    @cached_property
    def _is_lean(self) -> bool:
        return self.recipe.lean and is_expanded_whole(self.layer)

    def first_input(self, read: Read) -> Value:
        x = read.node.inputs[0]
        return self.times(x, self.balance) if self._is_lean and self._factors is not None else x

    @cached_property
    def _by_columns(self) -> bool:
        return all(read.inner_axis == 0 for read in self.layer.reads())

    @cached_property
    def _channel_axes(self) -> int:
        """How many of the leading axes tell channels apart."""
        is_filter = any(read.node.op in ("Conv", "ConvTranspose") for read in self.layer.reads())
        most = 1 if is_filter else len(self.shape) - 1
        return next((n for n in range(most, 0, -1) if math.prod(self.shape[n:]) >= _SHORTEST_ROW), 1)

    @cached_property
    def _factors(self) -> Array | None:
        """The balance, shaped to broadcast. It gives finer steps to the weights of loud channels."""
        if self.balance is None or self.layer.tensor.size < _FEWEST_PER_FACTOR * len(self.balance):
            return None
        axis, reads = self.layer.input_axis, self.layer.reads()
        if axis == 0 and any(read.is_lookup for read in reads):
            return None
        if self._is_lean and not all(_takes_rows(read) and read.inner_axis == axis for read in reads):
            return None
        return self.balance.reshape(-1, *[1] * (len(self.shape) - 1 - axis))

    @cached_property
    def _parts(self) -> list[Value]:
        """The integers, then the factors that turn them back into the weight."""
        by_columns, shape, lead = self._by_columns, self.shape, self._channel_axes
        length = shape[0] if by_columns else math.prod(shape[lead:])
        count = self.layer.tensor.size // length
        block = next((size for size in _BLOCKS if length % size == 0 and length > size), length)
        blocks = length // block if self.layer.tensor.size >= _FEWEST_FOR_BLOCKS and not self._is_lean else 1

        balance = self._factors

        def rows_of(weight: Array) -> Array:
            weight = weight if balance is None else weight / balance
            return weight.T if by_columns else weight.reshape(count, length)

        def laid_out(array: Array) -> Array:
            if by_columns:
                array = np.moveaxis(array, 0, -1)
                return array[0] if blocks == 1 else array
            if blocks > 1:
                return array
            return array.reshape(shape if array.size > count else shape[:lead] + (1,) * len(shape[lead:]))

        scales = self.scales(lambda weight: block_scales(rows_of(weight), blocks))
        grid = laid_out(np.broadcast_to(np.int8(LARGEST), (count, blocks, length // blocks))).shape
        integers = self.stored(dtypes.INT8, grid, lambda weight: laid_out(in_blocks(rows_of(weight), scales)))
        factors = [scales.steps, scales.rows] if blocks > 1 else [scales.rows * scales.steps]
        return [integers, *(self.factor(laid_out(factor)) for factor in factors)]

    def expanded(self, rows: Value | None) -> Value:
        build = self.build
        integers, scale, *others = (self.widened(part, rows) for part in self._parts)
        weight = build.op("Mul", integers, build.op("Mul", scale, *others) if others else scale)
        if others:
            weight = build.reshape(
                weight, self.shape if rows is None else [*[0] * (rows.rank or 0), self.shape[1]]
            )
        return weight if self._is_lean else self.times(weight, self._factors)
