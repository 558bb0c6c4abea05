"""Recognize `(x - mean) / sqrt(variance + epsilon)` from the square root in its middle."""

from __future__ import annotations

import math
from typing import Any

from onnxfold.ir import Node, Value
from onnxfold.ir.dim import product
from onnxfold.ops.accessors import reduced_axes
from onnxfold.ops.traits import RESHAPES
from onnxfold.passes.common.ranges import as_clamp
from onnxfold.passes.fuse.formula import (
    ARITHMETIC,
    GATE,
    Formula,
    Reader,
    X,
    is_close,
    scalar_beside,
    sources,
    symbol,
)
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

_MEAN, _MEAN_SQUARE, _VARIANCE = symbol("mean"), symbol("mean square"), symbol("variance")
_SUMS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "GlobalAveragePool")
_TOWARDS_INPUT = (*ARITHMETIC, *RESHAPES, *_SUMS, "Max", "Relu")
_TOLERANCE = 2.5e-7  # A mean spelt with a rounded `1 / count`, and its square.
_OVER_GATE = Formula({(("gate", -1),): 1.0})


class NormParameters(NamedTuple):
    """What is done to the normalized values. Each part is a float or an array."""

    scale: Any
    shift: Any


class Normalization(NamedTuple):
    x: Value
    axes: list[int]
    epsilon: float
    is_centered: bool
    results: list[tuple[Value, NormParameters]]  # Each is computed from the one before.


class _MomentReader(Reader):
    """Knows the moments of x along some axes, whether or not they keep their dims on the way."""

    through = (*ARITHMETIC, *RESHAPES)

    def __init__(self, x: Value, axes: list[int], count: int) -> None:
        super().__init__(x, arrays=True)
        self._axes, self._count = axes, count

    def other(self, node: Node) -> Formula | None:
        if node.op in _SUMS:
            return self._moment(node)
        if node.op in RESHAPES:
            formula = self.read(node.inputs[0]) if has_kept_shape(node.output, self.x, self._axes) else None
            return formula if formula is not None and _is_statistic(formula) else None
        clamp = as_clamp(node)
        return self._variance(clamp.x) if clamp and clamp[1:] == (0, math.inf) else None

    def _variance(self, value: Value) -> Formula | None:
        """Clamping a variance at 0 only hides rounding."""
        formula = self.read(value)
        factor = None if formula is None else formula.ratio(_MEAN_SQUARE - _MEAN * _MEAN, _TOLERANCE)
        return formula if isinstance(factor, float) and factor > 0 else None

    def _moment(self, node: Node) -> Formula | None:
        terms = self.read(node.inputs[0]) if reduced_axes(node) == self._axes else None
        if terms is None:
            return None
        if node.op == "ReduceSumSquare":
            terms = terms * terms
        for term, moment in ((X, _MEAN), (X * X, _MEAN_SQUARE), ((X - _MEAN) * (X - _MEAN), _VARIANCE)):
            if isinstance(factor := terms.ratio(term, _TOLERANCE), float):
                return moment * (factor * self._count if node.op.startswith("ReduceSum") else factor)
        return None


def _is_statistic(formula: Formula) -> bool:
    return all(
        isinstance(factor, float) and all(name != "x" for name, _ in monomial)
        for monomial, factor in formula.terms.items()
    )


def root_power(node: Node) -> float | None:
    """Return 0.5 for a square root and -0.5 for its inverse."""
    power = 0.5 if node.op == "Sqrt" else scalar_beside(node.inputs[1], node.inputs[0])
    return power if power in (0.5, -0.5) else None


def find_normalization(root: Node, build: Builder) -> Normalization | None:
    """Match around a square root. A centered reading wins over the RMS of a value that is centered."""
    path = list(sources(root.inputs[0], _TOWARDS_INPUT, limit=14))
    start = next((index for index, value in enumerate(path[:9]) if value.made_by(*_SUMS)), None)
    if start is None or start + 1 == len(path):
        return None
    axes = reduced_axes(path[start].made_by(*_SUMS) or root)
    differences = [index for index, value in enumerate(path[: start + 5]) if value.made_by("Sub")]
    if build.opset < 23 and not differences:
        return None  # An RMS, which has no operator yet.
    is_left_to_runtime = build.opset < 17 and build.target.fuses("layer-norm")
    if is_left_to_runtime and differences[0] > start and axes == [(path[start + 1].rank or 0) - 1]:
        return None
    uncentered = None
    for x in path[start + 1 : start + 6]:
        found = _match(root, x, axes) if axes and len(x.uses) > 1 else None
        if found is not None and found.is_centered:
            return found
        uncentered = uncentered or found
    return uncentered


def _match(root: Node, x: Value, axes: list[int]) -> Normalization | None:
    if x.shape is None or axes[-1] >= len(x.shape):
        return None
    count = product(x.shape[axis] for axis in axes)
    # Where the count is not known, a formula with a sum has no ratio to anything.
    reader = _MomentReader(x, axes, count if isinstance(count, int) else 0)
    radicand = reader.read(root.inputs[0])
    if radicand is None or not _is_statistic(radicand) or not 0 <= radicand.constant < math.inf:
        return None
    reader.known[root.output] = GATE if root_power(root) == 0.5 else _OVER_GATE
    one_pass = _MEAN_SQUARE - _MEAN * _MEAN
    for spread, centered in ((_VARIANCE, X - _MEAN), (one_pass, X - _MEAN), (_MEAN_SQUARE, X)):
        factor = radicand.varying.ratio(spread, _TOLERANCE)
        if factor is not None and factor > 0:
            factor = 1.0 if is_close(factor, 1.0, _TOLERANCE) else factor
            results = _results(reader, root.output, centered * _OVER_GATE * math.sqrt(factor))
            epsilon = radicand.constant / factor
            found = Normalization(x, axes, epsilon, centered is not X, results)
            return found if results else None
    return None


def _results(reader: Reader, gate: Value, normalized: Formula) -> list[tuple[Value, NormParameters]]:
    def affine(formula: Formula) -> NormParameters | None:
        scale = formula.varying.ratio(normalized, _TOLERANCE)
        return None if scale is None else NormParameters(scale, formula.constant)

    return reader.find(gate, affine)


def has_kept_shape(statistic: Value, x: Value, axes: list[int]) -> bool:
    """Tell whether a reduction's result, reshaped somehow, is laid out as `keepdims` would leave it."""
    if x.shape is None or statistic.shape is None or len(statistic.shape) != len(x.shape):
        return False
    # The number of elements is known, so one size follows from the others.
    doubtful = [
        axis for axis, size in enumerate(statistic.shape) if size != (1 if axis in axes else x.shape[axis])
    ]
    return not doubtful or (len(doubtful) == 1 and doubtful[0] not in axes)
