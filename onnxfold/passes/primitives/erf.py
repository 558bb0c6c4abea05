"""Erf as a Tanh of a polynomial, or as a ratio of two. Both are odd, and level off at exactly 1."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.primitives.speller import NoSpellingError, Speller, in_float32

# Minimax fits for relative error, in rising powers of x². The last of the first is positive, so that a large
# or infinite x needs no Clip.
_INSIDE_TANH = (
    1.12837927, 0.102769056, -1.91830644e-4, -6.19784795e-4, 8.7637378e-5, -5.6684838e-6, 1.41852688e-7,
)  # fmt: skip
_NUMERATOR = (1.12837877, 0.336025081, 0.0707289854, 0.0095377194, 3.36199632e-4)
_DENOMINATOR = (1, 0.631116955, 0.173108193, 0.0267491904, 2.40533469e-3, 1.92929942e-5)
_REACH = 4  # From here on, erf rounds to 1.
_OVERSHOOT = 1 + 7e-7  # Takes the ratio past 1 there. Short of 1, Gelu would grow with a negative input.


def spell_erf(node: Node, speller: Speller) -> Value:
    x, op = in_float32(speller, node.inputs[0]), speller.op
    if x.dtype != dtypes.FLOAT:
        raise NoSpellingError(f"its approximation is too coarse for {dtypes.name(x.dtype)}")

    def by_tanh() -> Value:
        return op("Tanh", op("Mul", _polynomial(speller, op("Mul", x, x), _INSIDE_TANH), x))

    def by_ratio() -> Value:
        near = speller.clip(x, -_REACH, _REACH)
        square = op("Mul", near, near)
        above = op("Mul", _polynomial(speller, square, [c * _OVERSHOOT for c in _NUMERATOR]), near)
        return speller.clip(op("Div", above, _polynomial(speller, square, _DENOMINATOR)), -1, 1)

    return speller.cast(speller.first(by_tanh, by_ratio), node.inputs[0].dtype)


def _polynomial(speller: Speller, x: Value, coefficients: Sequence[float]) -> Value:
    total = speller.op("Mul", x, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = speller.op("Mul", speller.op("Add", total, coefficient), x)
    return speller.op("Add", total, coefficients[0])
