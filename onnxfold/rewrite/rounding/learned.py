"""Tell trained weights from those that someone wrote down, whose sums can be exact."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Array, Node, Tensor, dtypes
from onnxfold.ir.arrays import distinct
from onnxfold.ops.traits import LINEAR_LAYERS

LAYERS = LINEAR_LAYERS | {"MatMulInteger", "com.microsoft::MatMulNBits"}

_SAMPLE = 256
_FEWEST_WEIGHTS = 6
_FEWEST_LEVELS = 32


def are_irregular(numbers: Array, fewest: int) -> bool:
    """Tell whether most of the numbers differ, and are neither short decimals nor multiples of 1/256."""
    given = np.abs(_sample(numbers))
    sizes = distinct(given[np.isfinite(given) & (given != 0)])
    wide = sizes.astype(np.float64)
    with np.errstate(all="ignore"):
        unit = 10.0 ** (np.floor(np.log10(wide)) - (1 if numbers.itemsize == 2 else 4))
        is_typed = (np.round(wide / unit) * unit).astype(np.float32).astype(sizes.dtype) == sizes.astype(
            np.float32
        )
        count = np.count_nonzero(~is_typed & (wide * 256 % 1 != 0))
    return bool(count >= max(fewest, given.size / 2))


def are_learned(weights: Array) -> bool:
    """Weights of one sign do not count: they may average, which keeps a flat input as it is."""
    sample = _sample(weights)
    return are_irregular(sample, _FEWEST_WEIGHTS) and bool((sample < 0).any() and (sample > 0).any())


def is_learned_table(table: Tensor | None) -> bool:
    if table is None or table.dtype not in dtypes.FLOATS or len(table.shape) < 2:
        return False
    return table.answer(_has_learned_weights)


def is_learned_bias(bias: Tensor | None) -> bool:
    return bias is not None and bias.dtype in dtypes.FLOATS and bias.answer(_has_learned_shifts)


def is_learned_layer(node: Node) -> bool:
    """Tell whether each result is a sum of several inputs times trained weights."""
    if node.op not in LAYERS:
        return False
    weight = node.inputs[1].const
    if weight is None:
        return node.op in ("Gemm", "MatMul") and is_learned_table(node.inputs[0].const)
    if node.op == "MatMulInteger":  # Its scale then comes from the data.
        source = node.inputs[0].producer
        is_dynamic = source is not None and source.op == "DynamicQuantizeLinear"
        return is_dynamic and weight.answer(_has_many_levels)
    if node.op.endswith("NBits"):
        return is_learned_bias(node.inputs[2].const)  # The scales of its blocks.
    is_scaling = node.op == "Conv" and math.prod(weight.shape[1:]) == 1
    return not is_scaling and is_learned_table(weight)


def _has_learned_weights(tensor: Tensor) -> bool:
    return are_learned(_leading(tensor))


def _has_learned_shifts(tensor: Tensor) -> bool:
    return are_irregular(_leading(tensor), 2)


def _has_many_levels(tensor: Tensor) -> bool:
    return len(distinct(_sample(_leading(tensor)))) >= _FEWEST_LEVELS


def _leading(tensor: Tensor) -> Array:
    return np.frombuffer(next(tensor.chunks(), b""), dtypes.to_numpy(tensor.dtype))


def _sample(array: Array) -> Array:
    return array.reshape(-1)[:: array.size // _SAMPLE | 1][:_SAMPLE]
