"""Pow as products, a Sqrt, or `Exp(y * Log(x))`, with C's results for negatives, zeros and infinities."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.common.ranges import range_of
from onnxfold.passes.common.users import shows_sign_of_zero
from onnxfold.passes.primitives.speller import NoSpellingError, Speller, in_float32
from onnxfold.rewrite.patch import Patch

# The error of a product grows with the number of its factors.
_MAX_FACTORS = 64


def spell_pow(node: Node, speller: Speller) -> Value:
    build, (x, y) = speller.build, node.inputs
    n = None if y.const is None else y.const.uniform
    if n is not None and math.isfinite(n) and (n % 1 == 0 or x.dtype in dtypes.FLOATS):
        result = _constant_power(node, speller, n)
        if y.shape == () or (x.shape is not None and x.shape == node.output.shape):
            return result
        return speller.op("Mul", result, build.const(np.ones(y.static_shape or ()), x.dtype))
    if x.dtype not in dtypes.FLOATS:
        raise NoSpellingError("a power of integers needs one whole, constant exponent")
    base = None if x.const is None or x.const.size != 1 else x.scalar
    if base is not None and 0 < base < math.inf and base != 1:

        def of_constant(wide: int) -> Value:
            logarithm = build.const(np.full(x.static_shape or (), math.log(base)), wide)
            return speller.op("Exp", speller.op("Mul", speller.cast(y, wide), logarithm))

        return _by_logarithm(node, speller, of_constant)
    return _by_logarithm(node, speller, lambda wide: _any_power(node, speller, wide))


def _constant_power(node: Node, speller: Speller, n: float) -> Value:
    build, op, dtype = speller.build, speller.op, node.inputs[0].dtype
    if n == 0:
        shape = node.inputs[0].static_shape
        sizes = build.op("Shape", node.inputs[0]) if shape is None else build.const(shape)
        return build.op("Expand", build.const(1, dtype), sizes)
    if dtype not in dtypes.FLOATS and n < 0:
        raise NoSpellingError("a negative power of integers is not defined")
    if dtype not in dtypes.FLOATS or n in (1, 2):
        return _product(speller, node.inputs[0], int(n))
    factors = abs(n) if n % 1 == 0 else abs(2 * n)
    if factors % 1 or factors > _MAX_FACTORS:
        if n % 1 == 0:
            return _by_logarithm(node, speller, lambda wide: _any_power(node, speller, wide))

        def of_positive(wide: int) -> Value:
            return op("Exp", op("Mul", op("Log", _fractional_base(node, speller, wide)), n))

        return _by_logarithm(node, speller, of_positive)
    if n % 1:
        x = op("Sqrt", _fractional_base(node, speller, _working_type(dtype)))
        if n < 0 or shows_sign_of_zero(node.output):
            build.freeze()
            x = speller.abs(x)  # The root of -0 is -0.
    else:
        x = in_float32(speller, node.inputs[0])
    # The reciprocal comes first, so that the product overflows only where the result does.
    return speller.cast(_product(speller, speller.reciprocal(x) if n < 0 else x, int(factors)), dtype)


def _product(speller: Speller, x: Value, count: int) -> Value:
    result = x
    for bit in f"{count:b}"[1:]:
        result = speller.op("Mul", result, result)
        result = speller.op("Mul", result, x) if bit == "1" else result
    return result


def _working_type(dtype: int) -> int:
    return dtypes.DOUBLE if dtype == dtypes.DOUBLE else dtypes.FLOAT


def _fractional_base(node: Node, speller: Speller, wide: int) -> Value:
    """A fractional power of a negative number is NaN, but that of -Inf is that of Inf."""
    x, op = speller.cast(node.inputs[0], wide), speller.op
    if range_of(node.inputs[0]).low > -math.inf:
        return x
    largest = float(np.finfo(dtypes.to_numpy(wide)).max)

    def by_maximum() -> Value:
        speller.build.freeze()
        return op("Max", x, op("Add", op("Mul", x, -0.5), -largest))  # Negative for each finite x.

    return speller.first(lambda: op("Where", speller.less(x, -largest), math.inf, x), by_maximum)


def _by_logarithm(node: Node, speller: Speller, power: Callable[[int], Value]) -> Value:
    """In float32, 2 ** 3 may come out as 7.9999995. Where a reader would magnify that, compute in double."""
    dtype = node.inputs[0].dtype

    def in_own_type() -> Value:
        result = speller.cast(power(_working_type(dtype)), dtype)
        if not Patch(speller.build, {node.output: result}).may_round():
            raise NoSpellingError("a step or a tie reads its result, which Exp and Log would round otherwise")
        return result

    def in_double() -> Value | None:
        speller.build.freeze()
        return None if dtype == dtypes.DOUBLE else speller.cast(power(dtypes.DOUBLE), dtype)

    return speller.first(in_own_type, in_double)


def _any_power(node: Node, speller: Speller, wide: int) -> Value:
    op, less = speller.op, speller.less
    x, y = (speller.cast(value, wide) for value in node.inputs)
    speller.build.freeze()
    size = speller.abs(x)
    # Where a factor is 0, the other may be infinite or NaN, and the power is 1 all the same.
    is_one = op("Or", op("Equal", y, 0), op("Equal", x, 1))
    is_one = op("Or", is_one, op("And", op("Equal", x, -1), op("Equal", y, y)))
    power = op("Where", is_one, 1, op("Exp", op("Mul", y, op("Log", size))))
    if range_of(node.inputs[0]).low > 0:
        return power
    half = op("Mul", y, 0.5)
    is_fraction = less(op("Floor", y), y)
    is_odd = op("Equal", speller.sub(half, op("Floor", half)), 0.5)
    has_sign = less(op("Add", x, speller.reciprocal(x)), 0)  # So has -0.
    has_no_root = op("And", is_fraction, op("And", less(x, 0), less(size, math.inf)))
    return op(
        "Where", has_no_root, math.nan, op("Where", op("And", has_sign, is_odd), speller.neg(power), power)
    )
