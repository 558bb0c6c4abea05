"""Mod in Div, Mul and Sub. Every result is exact: `a - floor(a / b) * b` alone is not, for floats."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.infer.elements import RANGES
from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.passes.common.integer_bounds import integer_bounds
from onnxfold.passes.common.ranges import SIGNIFICAND_BITS, range_of
from onnxfold.passes.primitives.speller import NoSpellingError, Speller, in_float32

_MAX_ROUNDS = 32
# Runtimes have far more kernels for these wider types.
_WIDER = {
    **dict.fromkeys((dtypes.INT8, dtypes.INT16, dtypes.UINT8, dtypes.UINT16), dtypes.INT32),
    dtypes.UINT32: dtypes.INT64,
}
# The exponents of the smallest number, and of the first that is too large.
_EXPONENTS = {
    dtypes.FLOAT16: (-24, 16),
    dtypes.BFLOAT16: (-133, 128),
    dtypes.FLOAT: (-149, 128),
    dtypes.DOUBLE: (-1074, 1024),
}


def spell_mod(node: Node, speller: Speller) -> Value:
    dtype = node.inputs[0].dtype
    if dtype in dtypes.INTEGERS:
        return speller.cast(_of_integers(node, speller), dtype)
    speller.build.freeze()
    narrow = dtypes.DOUBLE if dtype == dtypes.DOUBLE else dtypes.FLOAT
    ways = [
        lambda wide=wide: _of_floats(node, speller, wide) for wide in dict.fromkeys((narrow, dtypes.DOUBLE))
    ]
    return speller.cast(speller.first(*ways), dtype)


def _of_integers(node: Node, speller: Speller) -> Value:
    op, (dividends, divisors) = speller.op, map(integer_bounds, node.inputs)
    a, b = (speller.cast(value, _WIDER.get(value.dtype, value.dtype)) for value in node.inputs)
    lowest, highest = RANGES[a.dtype]
    if dividends.low == lowest and divisors.low <= -1 <= divisors.high:
        b = _without_minus_one(speller, b)

    def truncated(x: Value) -> Value:
        return speller.sub(x, op("Mul", op("Div", x, b), b))

    rest = truncated(a)
    if node.attr("fmod") or min(dividends.low, divisors.low) >= 0 or max(dividends.high, divisors.high) <= 0:
        return rest

    def by_comparison() -> Value:
        signed = rest if divisors.low >= 0 else op("Mul", rest, speller.sign(b))
        return op("Add", rest, op("Mul", speller.is_negative(signed), b))

    def by_second_division() -> Value | None:
        has_room = lowest // 2 <= divisors.low and divisors.high <= highest // 2
        return truncated(op("Add", rest, b)) if has_room else None

    return speller.first(by_comparison, by_second_division)


def _without_minus_one(speller: Speller, b: Value) -> Value:
    """The lowest integer over -1 overflows, which ends the process. Over 1 it leaves the same remainder."""
    if b.const is not None:
        return speller.build.derive(lambda array: np.where(array == -1, 1, array), b)
    unit = speller.op("Div", 1, b)  # 0, unless b is 1 or -1.
    return speller.op("Add", b, speller.sub(speller.op("Mul", unit, unit), unit))


def _of_floats(node: Node, speller: Speller, wide: int) -> Value | None:
    """Long division of the magnitudes, each round with a quotient so short that nothing is rounded."""
    op, (a, b) = speller.op, node.inputs
    moduli = _constant_moduli(speller, a, b, wide) if _is_ordinary(b) else _computed_moduli(speller, b, wide)
    if moduli is None and wide == dtypes.DOUBLE:
        raise NoSpellingError("an exact remainder by this divisor needs a wider type than double")
    if moduli is None:
        return None
    is_signed = range_of(a).low < 0
    a, b = (speller.cast(in_float32(speller, value), wide) for value in (a, b))
    rest = speller.abs(a) if is_signed else a
    for modulus in moduli:
        rest = speller.sub(rest, op("Mul", op("Floor", op("Div", rest, modulus)), modulus))
    if node.attr("fmod"):
        return op("Mul", rest, speller.sign(a)) if is_signed else rest
    sign = speller.sign(b)
    wraps = op("And", speller.less(op("Mul", a, sign), 0), speller.less(0, rest))
    return op("Mul", op("Where", wraps, speller.sub(speller.abs(b), rest), rest), sign)


def _is_ordinary(b: Value) -> bool:
    if b.const is None or not 0 < b.const.nbytes <= SMALL_BYTES or not b.const.all_finite:
        return False
    return bool(np.abs(b.const.numpy().astype(np.float64)).min() >= np.finfo(np.float32).tiny)


def _constant_moduli(speller: Speller, a: Value, b: Value, wide: int) -> list[Value] | None:
    assert b.const is not None
    sizes = np.abs(b.const.numpy().astype(np.float64))
    found = range_of(a)
    largest = min(max(-found.low, found.high, 1), math.ldexp(1 - 2**-53, _EXPONENTS[a.dtype][1]))
    step = SIGNIFICAND_BITS[wide] - _bits_gained(sizes)
    span = math.log2(largest) - math.log2(sizes.min()) + 1
    if step <= 0 or (rounds := math.ceil(span / step)) > _MAX_ROUNDS:
        return None
    moduli = [sizes]
    with np.errstate(over="ignore"):
        while len(moduli) < rounds:
            larger = moduli[-1] * 2.0**step
            moduli.append(np.where(larger <= largest, larger, moduli[-1]))
    return [speller.build.const(modulus, wide) for modulus in reversed(moduli)]


def _bits_gained(sizes: Array) -> int:
    """Return the bits that a product gains by any of these factors: none by a power of two."""
    numerators = [int(math.frexp(size)[0] * 2**53) for size in sizes.flat]
    return max((number // (number & -number) - 1).bit_length() for number in numerators)


def _computed_moduli(speller: Speller, b: Value, wide: int) -> list[Value] | None:
    (smallest, beyond), step = _EXPONENTS[b.dtype], SIGNIFICAND_BITS[wide] - SIGNIFICAND_BITS[b.dtype]
    if step <= 0 or 2 * beyond - smallest >= _EXPONENTS[wide][1]:
        return None
    # An infinite divisor leaves the dividend, as does any that is larger than all dividends.
    size = speller.abs(speller.cast(in_float32(speller, b), wide))
    size = speller.op("Where", speller.less(2.0**beyond, size), speller.build.const(2.0**beyond, wide), size)
    shifts = range(step, beyond - smallest, step)
    return [*[speller.op("Mul", size, 2.0**shift) for shift in reversed(shifts)], size]
