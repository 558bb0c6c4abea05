"""Constant scales and shifts: reading them from nodes, joining them, and knowing when that is safe."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Node, Tensor, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.passes.common.affine import Affine, affine_of, batchnorm_affine, collapsed
from onnxfold.passes.common.matching import keeps_shape
from onnxfold.passes.common.weights import can_rewrite, loses_digits
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

AFFINE_OPERATORS = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
FULL_FLOATS = (dtypes.FLOAT, dtypes.DOUBLE)
ONE, ZERO = np.ones(()), np.zeros(())
IDENTITY = Affine(ONE, ZERO)

_MAX_ELEMENTS = 1 << 18


class Limits(NamedTuple):
    """How far arithmetic in a float type may be reordered with no more than rounding error."""

    magnitude: float  # A constant beyond this, or its inverse, is there to overflow, mask or underflow.
    offset: float  # An offset beyond this is there to mask or to round, as in `(x + 2**23) - 2**23`.
    centring: float  # The largest offset that may be applied later than the source did.
    response: float  # The most that such an offset may amount to once weights have multiplied it.
    epsilon: float  # An offset this much smaller than the one before it guards against a zero.


_FULL = Limits(2.0**24, 2.0**12, 128, 32, 2.0**-8)
_HALF = Limits(2.0**8, 2.0**8, 2, 2, 2.0**-3)


def is_half(dtype: int) -> bool:
    return dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)


def limits_of(dtype: int) -> Limits:
    return _HALF if is_half(dtype) else _FULL


def largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0)) if array.ndim else abs(float(array))


def is_tame(affine: Affine, dtype: int) -> bool:
    limits, scale = limits_of(dtype), affine.scale
    if not (
        1 / limits.magnitude <= largest(scale) <= limits.magnitude and largest(affine.shift) <= limits.offset
    ):
        return False
    # In float16, the weights of one channel can underflow while the others are fine.
    return not (scale.ndim and is_half(dtype) and (np.abs(scale[scale != 0]) < 1 / limits.magnitude).any())


def can_centre_later(shift: Array, gain: float, dtype: int) -> bool:
    """Tell whether a shift may wait until after a sum with weights up to `gain`, where it may cancel."""
    limits, size = limits_of(dtype), largest(shift)
    return not size or (size <= limits.centring and size * gain <= limits.response)


def has_extreme_factor(node: Node) -> bool:
    """Tell whether an elementwise product has a constant that is there to overflow, mask or underflow."""
    limit = limits_of(node.output.dtype).magnitude
    constants = [value.const for value in node.inputs if value.const is not None]
    return node.op != "MatMul" and not all(1 / limit <= const.max_abs <= limit for const in constants)


def read_affine(node: Node, build: Builder) -> tuple[int, Affine] | None:
    """Return which input a node scales and shifts, and how; None if that is not all that it does."""
    dtype = node.output.dtype
    if dtype not in dtypes.FLOATS or node.op not in AFFINE_OPERATORS:
        return None
    if node.op == "Neg":
        return 0, Affine(-ONE, ZERO)
    found = _read_batchnorm(node, build) if node.op == "BatchNormalization" else _read_arithmetic(node)
    if found is None or not (found[1].scales or found[1].shifts):
        return None
    return found if is_tame(found[1], dtype) else None


def _read_arithmetic(node: Node) -> tuple[int, Affine] | None:
    index = int(node.inputs[0].const is not None)
    x, operand = node.inputs[index], node.inputs[1 - index]
    const = operand.const
    if const is None or x.const is not None or not 0 < const.size <= _MAX_ELEMENTS:
        return None
    if (node.op == "Div" and index) or not can_rewrite(operand) or not keeps_shape(operand, x):
        return None
    numbers = const.answer(_numbers_of) if const.nbytes <= SMALL_BYTES else _numbers_of(const)
    if node.op == "Mul":
        return index, Affine(numbers, ZERO)
    if node.op == "Div":
        return (index, Affine(np.asarray(1 / numbers), ZERO)) if numbers.all() else None
    if node.op == "Add":
        return index, Affine(ONE, numbers)
    return index, Affine(-ONE, numbers) if index else Affine(ONE, np.asarray(-numbers))


def _numbers_of(const: Tensor) -> Array:
    return collapsed(const.numpy())


def _read_batchnorm(node: Node, build: Builder) -> tuple[int, Affine] | None:
    rank = node.inputs[0].rank
    is_wanted = any(selected.definition.name == "fold-batchnorm" for selected in build.context.plan.passes)
    affine = batchnorm_affine(node) if is_wanted and rank is not None and rank >= 2 else None
    if affine is None or rank is None or affine.scale.ndim != 1 or not affine.scale.size:
        return None
    return 0, affine.on_axis(1 - rank)


def joined(first: Affine, second: Affine, dtype: int) -> Affine | None:
    """Return what `first` and then `second` do, unless one step would lose what two keep."""
    parts = [part for part in (*first, *second) if part.ndim]
    if len(parts) > 1 and np.broadcast(*parts).size > max(part.size for part in parts):
        return None
    limits, carried = limits_of(dtype), first.shift * second.scale
    result = affine_of(first.scale * second.scale, carried + second.shift)
    # `(x - m) * s` subtracts exactly near m, and `x * s - m * s` does not.
    if second.scales and largest(carried) > limits.centring:
        return None
    if first.shifts and second.shifts and not _adds_safely(carried, second.shift, limits):
        return None
    return result if is_tame(result, dtype) and not loses_digits(result.shift, dtype) else None


def _adds_safely(first: Array, second: Array, limits: Limits) -> bool:
    """Refuse `(1 - x) + 1e-7`, which must not be 0 at 1, and `(x + 1000) - 1000`, which rounds."""
    if largest(second) < limits.epsilon * largest(first):
        return False
    if ((second != 0) & (np.abs(second) < np.abs(first) / limits.magnitude * 16)).any():
        return False
    cancelling = np.where(np.abs(first + second) < np.abs(first) / 2, first, 0)
    return largest(cancelling) <= limits.centring


def as_one_node(x: Value, affine: Affine, build: Builder) -> Value | None:
    """Stage it as at most one Mul, Add or Sub."""
    if not affine.shifts:
        return build.op("Mul", x, build.const(affine.scale, x.dtype, "scale")) if affine.scales else x
    if not affine.scales:
        return build.op("Add", x, build.const(affine.shift, x.dtype, "shift"))
    if not affine.scale.ndim and affine.scale == -1:
        return build.op("Sub", build.const(affine.shift, x.dtype, "shift"), x)
    return None


def shift_before_scale(affine: Affine, dtype: int) -> Affine | None:
    """Return the shift `t` for which it is `(x + t) * scale`."""
    if not affine.scale.all():
        return None
    shift = affine_of(ONE, affine.shift / affine.scale)
    return shift if is_tame(shift, dtype) and not loses_digits(shift.shift, dtype) else None
