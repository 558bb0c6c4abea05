"""Tell whether constants, attributes and measured tensors lie within float16's range."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxfold.ir import Node, Tensor, Value, dtypes

FLOAT16_MAX = 65504.0
FLOAT16_SMALLEST_NORMAL = 2.0**-14
# Float16 still holds this to 0.4 %, and it lies just below the usual epsilon of 1e-5.
SMALLEST_EPSILON = 2.0**-17
# Real inputs go further than test inputs.
HEADROOM = 4
_NEAR_ONE = 2.0**-7  # Float16 holds a smaller distance from 1 to no better than 3 %.
_BOUNDING = frozenset({"Clip", "Dropout", "Max", "Min"})


def fits(value: Value, measured: Mapping[Value, float]) -> bool:
    """A value that no run reached may be anything, unless nothing could be run."""
    tensor = value.const or value.stored
    if isinstance(tensor, Tensor):
        return _is_in_range(_largest_finite(tensor))
    return _is_in_range(measured[value]) if value in measured else not measured


def has_extreme_number(node: Node) -> bool:
    """Tell whether a constant or an attribute is an epsilon that would vanish, or close to an infinity."""
    tensors = [value.const for value in node.inputs] + list(node.attributes.values())
    floats = [item for item in tensors if isinstance(item, Tensor) and item.dtype == dtypes.FLOAT]
    if not all(_is_in_range(_largest_finite(tensor)) for tensor in floats):
        return True
    if node.op in _BOUNDING and any(map(_is_nearly_one, _scalars(node))):
        return True
    if node.op in ("Add", "Max") and any(0 < t.summary.min < SMALLEST_EPSILON for t in floats if t.size > 1):
        return True
    if node.op == "Div" and (divisor := node.inputs[1].array) is not None:
        return bool(((divisor != 0) & (np.abs(divisor) < FLOAT16_SMALLEST_NORMAL)).any())
    if node.op == "BatchNormalization" and (variance := node.inputs[4].const) is not None:
        return bool(variance.size and variance.summary.min + node.attr("epsilon") < SMALLEST_EPSILON)
    if node.attr("stash_type") == dtypes.FLOAT:  # The statistics and the epsilon stay float32.
        return False
    if node.op == "GroupNormalization":  # Without a stash type, it squares in the input's type.
        return True
    numbers = [abs(number) for number in node.attributes.values() if isinstance(number, float)]
    return any(0 < number < SMALLEST_EPSILON or FLOAT16_MAX < number < np.inf for number in numbers)


def _scalars(node: Node) -> list[float]:
    given = [*(value.scalar for value in node.inputs), *node.attributes.values()]
    return [number for number in given if isinstance(number, float)]


def _is_nearly_one(bound: float) -> bool:
    """A bound of `1 - epsilon` keeps `Log(1 - p)` finite, and float16 would lose the epsilon."""
    return 0 < 1 - abs(bound) < _NEAR_ONE


def _is_in_range(largest: float) -> bool:
    return largest * HEADROOM <= FLOAT16_MAX and not 0 < largest < FLOAT16_SMALLEST_NORMAL


def _largest_finite(tensor: Tensor) -> float:
    if tensor.all_finite:
        return float(tensor.max_abs)
    array = tensor.numpy()
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
