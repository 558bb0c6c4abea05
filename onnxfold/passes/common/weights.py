"""Guards for rules that change weights. New ones round anew, which shows where most of their sum cancels."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Array, Node, Tensor, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.traits import REORDERING

_FOLLOWED = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization", *REORDERING)
_MAX_STEPS = 4


def can_rewrite(weight: Value, limit: int = SMALL_BYTES) -> bool:
    """Tell whether a changed copy can take a constant's place: the old one must go, or be small."""
    const, others = weight.const, len(weight.uses) - 1
    if const is None or others <= 0:
        return const is not None
    # Each reader may take a copy. A vector is small beside the layer that it belongs to.
    is_vector = const.size == max(const.shape, default=1)
    return const.nbytes * (1 if is_vector else others) <= limit


def fits(array: Array, dtype: int) -> bool:
    """Tell whether every element is finite, and stays so in this float type."""
    with np.errstate(over="ignore"):
        return bool(np.isfinite(array.astype(dtypes.to_numpy(dtype))).all())


def largest_offset(dtype: int) -> float:
    """Return the most that may be taken off a sum of rounded terms, beside a result of about 1."""
    return {dtypes.FLOAT: 256, dtypes.DOUBLE: 2.0**32}.get(dtype, 4)


def loses_digits(offset: Array, dtype: int) -> bool:
    """Tell whether a merged offset is so large that its type drops what a smaller part of it added."""
    if not np.abs(offset).max(initial=0) > largest_offset(dtype):
        return False
    with np.errstate(all="ignore"):
        stored = np.asarray(offset).astype(dtypes.to_numpy(dtype)).astype(np.float64)
        return bool((np.abs(stored - offset)[np.abs(offset) > largest_offset(dtype)] > 0).any())


def rounds(factor: Array) -> bool:
    """Tell whether a product with it can be inexact, as one with a power of two is not."""
    if factor.size and abs(math.frexp(factor.flat[0])[0]) not in (0, 0.5):  # It settles most cases.
        return True
    fractions = np.abs(np.frexp(factor)[0])
    return not ((fractions == 0) | (fractions == 0.5)).all()


def cancels_offsets(weight: Tensor) -> bool:
    """Tell whether small filters sum to zero, as differences do. Rounded ones would let an offset through."""
    if len(weight.shape) < 2 or not 0 < weight.nbytes <= SMALL_BYTES:
        return False
    rows = weight.numpy().astype(np.float64).reshape(weight.shape[0], -1)
    for filters in (rows, rows.T) if len(weight.shape) == 2 else (rows,):
        with np.errstate(all="ignore"):
            sizes = np.abs(filters).sum(1)
            balanced = np.count_nonzero(np.abs(filters.sum(1)) < sizes * 2.0**-11)
        if balanced and 2 * balanced >= np.count_nonzero(sizes):
            return True
    return False


def is_recentred(value: Value) -> bool:
    """Tell whether a large constant is soon taken off the value, as a mean is."""
    for _ in range(_MAX_STEPS):
        if len(value.uses) > _MAX_STEPS:
            break
        if any(_offset_of(reader) > largest_offset(value.dtype) for reader, _ in value.uses):
            return True
        step = value.sole_user(*_FOLLOWED)
        if step is None:
            break
        if step.op in ("Mul", "Div") and all(operand.const is None for operand in step.inputs):
            break
        value = step.output
    return False


def _offset_of(node: Node) -> float:
    if node.op == "BatchNormalization":
        mean, variance = node.inputs[3].array, node.inputs[4].array
        if mean is None or variance is None or mean.shape != variance.shape:
            return 0
        with np.errstate(all="ignore"):
            return float((abs(mean) / np.sqrt(variance.astype(float) + node.attr("epsilon"))).max(initial=0))
    constants = [value.const for value in node.inputs if value.const is not None]
    if node.op not in ("Add", "Sub") or not constants or constants[0].dtype not in dtypes.FLOATS:
        return 0
    low, high = constants[0].summary
    return 0 if low < high == 0 else float(constants[0].max_abs)  # A mask hides, and cancels nothing.
