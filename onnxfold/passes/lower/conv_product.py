"""One MatMul or Gemm as a 1x1 Conv."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxfold.ir import Node, Value
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.traits import DEQUANTIZE, QUANTIZE
from onnxfold.passes.common.advice import how_to_fix
from onnxfold.passes.common.affine import scaled_weight
from onnxfold.passes.common.weights import fits
from onnxfold.passes.lower.common import Axes, arranged, count_growth, why_no_conv
from onnxfold.passes.lower.conv_layout import Layout, arranged_quantized
from onnxfold.rewrite import Builder

PRODUCTS = ("MatMul", "Gemm")
# The transpose of Gemm's third input, by its rank.
_TRANSPOSED: tuple[Axes, ...] = ((None, None), (0, None), (1, 0))


@dataclass(frozen=True)
class Product:
    """`data @ weights`. With `swapped` the weights are the first operand, and the transposes are multiplied.

    `flip_data` says that the features are on the last axis but one; `flip_weights` that the weights
    are [outputs, features].
    """

    node: Node
    data: Value
    weights: Value
    addend: Value | None
    flip_data: bool
    flip_weights: bool
    swapped: bool

    @property
    def keeps_rank(self) -> bool:
        """Whether the result differs from the data only in the size of the last axis."""
        rank = self.weights.rank or 0
        return (
            not self.swapped
            and 2 <= rank <= max(self.data.rank or 0, 2)
            and (rank == 2 or self.data.rank != 1)
        )

    def features_last(self, build: Builder) -> Value:
        return _flipped(build, self.data) if self.flip_data else self.data

    def suits(self, layout: Layout) -> bool:
        """Tell whether the addend can be added in the layout."""
        return self.addend is None or layout.takes(self.addend)

    def scaled_addend(self, build: Builder) -> Value | None:
        beta = self.node.attr("beta", 1.0)
        return self.addend if self.addend is None or beta == 1 else _times(build, self.addend, beta)

    def convolve(self, build: Builder, view: Value, layout: Layout) -> Value:
        """Stage the Conv on the data, which is in the layout, and whatever Gemm adds to a product."""
        node = self.node
        alpha = node.attr("alpha", 1.0)
        filters = self._filters(build)
        if alpha != 1 and filters.const is not None:
            scaled = scaled_weight(filters, np.array(alpha), build, max_copy=filters.const.nbytes)
            filters, alpha = (filters, alpha) if scaled is None else (scaled, 1)
        addend = self.scaled_addend(build)
        if addend is not None and self.swapped:
            addend = arranged(build, addend, _TRANSPOSED[addend.rank or 0], addend.rank or 0)
        bias = _as_bias(build, addend, filters) if addend is not None and alpha == 1 else None
        result = build.op("Conv", view, filters, bias, kernel_shape=[1, 1])
        assert result.producer is not None
        result.producer.name = node.name
        if alpha != 1:
            result = _times(build, result, alpha)
        if addend is not None and bias is None:
            result = build.op("Add", result, layout.enter(build, addend))
        return result

    def finished(self, build: Builder, result: Value) -> Value:
        """Give a result that has left the layout the axes that the node's has."""
        rank, weight_rank = self.data.rank, self.weights.rank or 0
        if weight_rank == 1:
            return build.squeeze(result, [-1])
        if self.swapped and rank != 1:
            result = _flipped(build, result)
        return result if rank is None else build.unsqueeze(result, range(weight_rank - max(rank, 2)))

    def _filters(self, build: Builder) -> Value:
        rank = self.weights.rank or 0
        rows, columns = (0, None) if rank == 1 else (rank - 2, rank - 1)
        axes = (rows, columns) if self.flip_weights and rank > 1 else (columns, rows)
        _count_copy(build, self.weights)
        return arranged_quantized(build, self.weights, (*axes, None, None), rank)


def read_product(node: Node, build: Builder) -> Product | str:
    """Choose which operand becomes the filters, or say why neither can."""
    a, b = node.inputs[:2]
    if reason := why_no_conv(build, a.dtype or b.dtype):
        return reason
    flip_a, flip_b = bool(node.attr("transA", 0)) and a.rank != 1, bool(node.attr("transB", 0))
    addend = node.input(2) if node.attr("beta", 1.0) else None
    can_swap = _is_one_matrix(a) and bool(b.rank) and (node.op == "MatMul" or a.rank == 2)
    if can_swap and _is_weight(a) and not _is_weight(b):
        product = Product(node, b, a, addend, not flip_b and b.rank != 1, not flip_a, swapped=True)
    elif _is_one_matrix(b):
        product = Product(node, a, b, addend, flip_a, flip_b, swapped=False)
    elif not b.shape:
        return "the rank of its second operand is not known"
    elif all(size == 1 for size in b.shape[:-2] if isinstance(size, int)) and (
        flag := how_to_fix(build.model, b, b.shape[:-2])
    ):
        return f"its second operand may hold several matrices; {flag} would help, if that leaves one"
    else:
        return "its second operand holds several matrices, and a Conv has one set of filters"
    data, weights = product.data, product.weights
    if data.rank is None and (node.op == "Gemm" or weights.rank != 2 or build.opset < 11):
        return "the rank of its first operand is not known"
    if data.rank == 0 or (addend is not None and addend.rank not in range((data.rank or 0) + 1)):
        return "the ranks of its operands do not suit it, or are not known"
    return "its weights are empty" if 0 in (weights.shape or ()) else product


def _is_one_matrix(value: Value) -> bool:
    return bool(value.shape) and all(size == 1 for size in (value.shape or ())[:-2])


def _stored(value: Value) -> Value:
    """Look through Q and DQ."""
    for operators in (DEQUANTIZE, QUANTIZE):
        if (node := value.made_by(*operators)) is not None:
            value = node.inputs[0]
    return value


def _is_weight(value: Value) -> bool:
    return _stored(value).stored is not None or _stored(value).const is not None


class _Copied(set[Value]):
    """The weights whose copy has been counted."""

    outlives_facts = True


def _count_copy(build: Builder, weights: Value) -> None:
    stored, counted = _stored(weights), build.context.state(_Copied)
    if stored.const is None or stored.const.nbytes <= SMALL_BYTES or stored in counted:
        return
    counted.add(stored)
    if any(reader.op not in PRODUCTS for reader, _ in weights.uses):
        count_growth(build.context, "matmul-to-conv copies weights that others read", stored.const.nbytes)


def _flipped(build: Builder, value: Value) -> Value:
    rank = value.rank or 0
    return arranged_quantized(build, value, [*range(rank - 2), rank - 1, rank - 2], rank)


def _times(build: Builder, value: Value, factor: float) -> Value:
    if value.const is not None and value.const.nbytes <= SMALL_BYTES:
        product = value.const.numpy().astype(np.float64) * factor
        if fits(product, value.dtype):
            return build.const(product, value.dtype, stem=value.name)
    return build.op("Mul", value, build.const(factor, value.dtype))


def _as_bias(build: Builder, addend: Value, filters: Value) -> Value | None:
    """Return the addend as a Conv's bias, if it is the same for all rows."""
    shape, channels = addend.shape or (), (filters.shape or (None,))[0]
    if any(size != 1 for size in shape[:-1]):
        return None
    if shape[-1:] == (channels,):
        return arranged_quantized(build, addend, [len(shape) - 1], len(shape))
    if addend.const is not None and addend.const.size == 1 and isinstance(channels, int):
        return build.derive(lambda x: np.full(channels, x.reshape(())), addend, shape=[channels])
    return None
