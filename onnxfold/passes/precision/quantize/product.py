"""Products in int8 that need no ranges: each row of activations is rotated, and scaled by its own peak.

The rotation spreads a row's outliers over blocks of 32. It is exact, as is the balance that may precede it.
"""

from __future__ import annotations

import itertools
import math
from functools import cached_property

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.accessors import window_of
from onnxfold.passes.precision.quantize.form import Form
from onnxfold.passes.precision.quantize.integers import LARGEST, hadamard, in_rows, product_scales, rotated
from onnxfold.passes.precision.quantize.layers import Read
from onnxfold.rewrite import END

_BLOCKS = (32, 16, 8)
_PADDED_BLOCK = 16
_SHORTEST_SUM = 32
_LONGEST_SUM = 2**31 // (255 * LARGEST)  # The sum is an int32.
_MOST_TAPS = 16
# A row of zeros must not be divided by its peak, nor a row with an infinity.
_PEAKS = (1e-30, float(np.finfo(np.float32).max))


class Int8Product(Form):
    """For MatMul, Gemm and Conv, and for the lookups in a table that is tied to one of them."""

    name = "int8-product"
    computes = True

    def fits(self) -> bool:
        reads = self.layer.reads()
        products = [read for read in reads if not read.is_lookup]
        if not products or not self.build.has("MatMulInteger") or len(self.shape) < 2:
            return False
        if not all(map(_is_conv, reads)) and not all(read.inner_axis == self._inner_axis for read in reads):
            return False
        if any(not read.node.inputs[0].rank for read in products if read.node.op == "MatMul"):
            return False
        is_padded = self._length % self._block
        return _SHORTEST_SUM <= self._length <= _LONGEST_SUM and not (is_padded and self._is_table)

    @cached_property
    def _inner_axis(self) -> int:
        return int(self.layer.reads()[0].inner_axis != 0)

    @cached_property
    def _is_table(self) -> bool:
        return any(read.is_lookup for read in self.layer.reads())

    @cached_property
    def _length(self) -> int:
        return math.prod(self.shape[1:]) if self._inner_axis else self.shape[0]

    @cached_property
    def _block(self) -> int:
        return next((size for size in _BLOCKS if self._length % size == 0), _PADDED_BLOCK)

    @cached_property
    def _weights(self) -> tuple[Value, Array]:
        """The rotated integers, with a scale for each output channel. Only a table keeps its rows."""
        inner_axis, is_table, block = self._inner_axis, self._is_table, self._block
        factors = 1 if self.balance is None else np.resize(self.balance, self._length)  # For each tap.

        def prepare(rows: Array) -> Array:
            return rotated(rows / factors, block)

        def rows_of(weight: Array) -> Array:
            return np.moveaxis(weight, 1, -1).reshape(len(weight), -1) if inner_axis else weight.T

        saturates = self.build.target.has_quirk("int8-saturation")
        scales = self.scales(lambda weight: product_scales(rows_of(weight), prepare, saturates))

        def integers(weight: Array) -> Array:
            rows = in_rows(rows_of(weight), prepare, scales)
            return rows if is_table else rows.T

        shape = (len(scales), self._length + -self._length % self._block)
        return self.stored(dtypes.INT8, shape if is_table else shape[::-1], integers), scales

    def write(self, read: Read) -> list[Value]:
        node = read.node
        if read.is_lookup:
            return [self._lookup(node.inputs[1])]
        if node.op == "Conv":
            return [self._conv(node)]
        if node.op == "Gemm":
            return [self._gemm(node)]
        rank = node.inputs[0].rank or 0
        return [self._product(self._rotate(self._balanced(node.inputs[0]), rank, self._length), rank)]

    def _lookup(self, rows: Value) -> Value:
        build, (table, scales) = self.build, self._weights
        found = build.cast(build.op("Gather", table, rows), dtypes.FLOAT)
        found = build.op("Mul", found, build.op("Gather", self.factor(scales[:, None]), rows))
        return self._balanced(self._rotate(found, (rows.rank or 0) + 1, self._length, back=True))

    def _gemm(self, node: Node) -> Value:
        build = self.build
        x = build.transpose(node.inputs[0], (1, 0)) if node.attr("transA") else node.inputs[0]
        y = self._product(self._rotate(self._balanced(x), 2, self._length), 2, node.attr("alpha"))
        addend, beta = node.input(2), node.attr("beta")
        if addend is None or beta == 0:
            return y
        return build.op("Add", y, addend if beta == 1 else build.op("Mul", addend, self._number(beta)))

    def _conv(self, node: Node) -> Value:
        """Each output position is a row that holds the channels of all its taps."""
        build, window, rank, channels = self.build, window_of(node), len(self.shape), self.shape[1]
        assert window is not None
        axes = list(range(1, rank - 1))
        x = self._balanced(build.transpose(node.inputs[0], (0, *range(2, rank), 1)))
        if is_rotated := channels % self._block == 0:  # Once for all taps.
            x = self._rotate(x, rank, channels)
        if any(window.pads):
            x = build.pad(x, [0, *window.pads[: len(axes)], 0, 0, *window.pads[len(axes) :], 0])
        spans = [(size - 1) * step for size, step in zip(window.sizes, window.dilations, strict=True)]
        offsets = [range(0, span + 1, step) for span, step in zip(spans, window.dilations, strict=True)]
        if any(spans) or max(window.strides) > 1:
            taps = [
                build.slice(
                    x, at, [a - b or END for a, b in zip(at, spans, strict=True)], axes, window.strides
                )
                for at in itertools.product(*offsets)
            ]
            x = build.concat(taps, rank - 1)
        y = self._product(x if is_rotated else self._rotate(x, rank, self._length), rank)
        if (bias := node.input(2)) is not None:
            y = build.op("Add", y, bias)
        return build.transpose(y, (0, rank - 1, *axes))

    def _balanced(self, x: Value) -> Value:
        return self.times(x, self.balance)

    def _rotate(self, x: Value, rank: int, length: int, back: bool = False) -> Value:
        """The matrix is divided by its size, so that no sum overflows."""
        build, block, lead = self.build, self._block, [0] * (rank - 1)
        if missing := -length % block:
            x = build.pad(x, [*lead, 0, *lead, missing])
        matrix = hadamard(block) / np.float32(block)
        blocks = build.reshape(x, [*lead, (length + missing) // block, block])
        mixed = build.op("MatMul", blocks, build.const(matrix.T.copy() if back else matrix, stem="hadamard"))
        return build.reshape(mixed, [*lead, length + missing])

    def _product(self, x: Value, rank: int, factor: float = 1.0) -> Value:
        build, (weights, scales) = self.build, self._weights
        peak = build.clip(build.reduce("ReduceMax", build.op("Abs", x), [rank - 1]), *_PEAKS)
        middle = build.const(np.uint8(LARGEST + 1))
        rows = build.op("QuantizeLinear", build.op("Div", x, peak), self._number(1 / LARGEST), middle)
        weights = build.transpose(weights, (1, 0)) if self._is_table else weights
        y = build.cast(build.op("MatMulInteger", rows, weights, middle), dtypes.FLOAT)
        y = build.op("Mul", y, self.factor(scales * np.float32(factor / LARGEST)))
        return build.op("Mul", y, peak)

    def _number(self, number: float) -> Value:
        return self.build.const(number, dtypes.FLOAT)


def _is_conv(read: Read) -> bool:
    node = read.node
    if node.op != "Conv" or read.position != 1 or node.attr("group") != 1:
        return False
    window = window_of(node)
    return window is not None and math.prod(window.sizes) <= _MOST_TAPS
