"""How far apart two values are, and whether a value could show a difference at all."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfold.ir import Array
from onnxfold.settings.options import CheckOptions
from onnxfold.tuples import NamedTuple
from onnxfold.verification.acceptance import EQUAL, Acceptance
from onnxfold.verification.probes.flow import Flow

_SINGLE = 2.0**-23
# By the rounding of the arithmetic. Each leaves room for a few hundred layers of it to add up.
_TOLERANCES = ((2.0**-52, 1e-9), (_SINGLE, 1e-4), (2.0**-10, 1e-2), (math.inf, 5e-2))
_SQUASHED_ROUNDINGS = 4  # Of 1. Two kernels for a Sigmoid may differ by so much.
_SENTINEL = 1e4  # Masks put -1e4, -1e9 or the lowest float among ordinary numbers.
_SATURATED_SHARE = 0.9
_ENOUGH_LIVE = 500  # Elements that make a sparse tensor telling all the same.


class Gap(NamedTuple):
    """The largest and the average error of the elements, each relative to the element and its tensor."""

    peak: float = 0.0
    mean: float = 0.0
    kind: str = ""  # Words for a difference that is not one of degree.

    def __str__(self) -> str:
        return self.kind or f"a relative error of {self.peak:.3g}"


@dataclass(frozen=True)
class Tolerance:
    """Judges one tensor. `rounding` is the relative spacing of the floats that led to it."""

    rounding: float
    squashed: bool = False
    rtol: float | None = None
    atol: float | None = None
    acceptance: Acceptance = EQUAL
    extreme: bool = False  # On such inputs the source may overflow, and the other model need not.

    def rounding_for(self, value: Any) -> float:
        own = float(np.finfo(value.dtype).eps) if is_float(value) else 0.0
        return max(self.rounding, own) or _SINGLE

    def limit(self, want: Any) -> float:
        if self.atol is not None and (self.rtol == 0 or _is_discrete(want)):
            return self.atol
        return 0.0 if _is_discrete(want) else self._rtol(want)

    def _rtol(self, want: Any) -> float:
        rounding = self.rounding_for(want)
        automatic = next(tolerance for limit, tolerance in _TOLERANCES if rounding <= limit)
        automatic = min(self.acceptance.slack * automatic, _TOLERANCES[-1][1])
        return automatic if self.rtol is None else self.rtol

    def settled(self, want: Any, got: Any) -> Any:
        """Take out what a squashing kernel rounds, which a norm would add up over a saturated tensor."""
        if not (self.squashed and is_float(want) and is_float(got) and want.shape == got.shape):
            return got
        return np.where(np.abs(got - want) <= _SQUASHED_ROUNDINGS * _SINGLE, want, got)

    def gap(self, want: Any, got: Any) -> Gap:
        if isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
            return self._between_arrays(want, got)
        if type(want) is not type(got):
            return _unlike(f"{_describe(want)} against {_describe(got)}")
        if want is None:
            return Gap()
        if len(want) != len(got):
            return _unlike(f"{len(want)} elements against {len(got)}")
        if isinstance(want, dict):
            return self.gap([want], [got])
        if want and isinstance(want[0], dict):
            if any(not isinstance(b, dict) or a.keys() != b.keys() for a, b in zip(want, got, strict=True)):
                return _unlike("maps with other keys")
            pairs = [(a[key], b[key]) for a, b in zip(want, got, strict=True) for key in a]
            return self.gap(*(np.array(side) for side in zip(*pairs, strict=True))) if pairs else Gap()
        return max((self.gap(a, b) for a, b in zip(want, got, strict=True)), default=Gap())

    def _between_arrays(self, want: Array, got: Array) -> Gap:
        same_type = want.dtype == got.dtype or (self.acceptance.rounding and is_float(want) and is_float(got))
        if want.shape != got.shape or not same_type:
            return _unlike(f"{_describe(want)} against {_describe(got)}")
        if is_float(want) and want.dtype == got.dtype and np.array_equal(_bits(want), _bits(got)):
            return Gap()
        if not is_float(want):
            if not (unequal := want != got).any():
                return Gap()
            count, share = np.count_nonzero(unequal), float(np.mean(unequal))
            words = f"{count} of {want.size} elements that are not equal"
            if self.atol is None or want.dtype.kind not in "iu":
                return Gap(share, share, words)
            return Gap(max(1.0, float(np.abs(want.astype(float) - got).max())), share, words)
        wide = np.result_type(want, got, np.float32)
        a, b = want.astype(wide, copy=False).ravel(), got.astype(wide, copy=False).ravel()
        errors = _distances(a, b)
        if not errors.max(initial=0) < math.inf:
            finite = np.isfinite(a) & np.isfinite(b)
            # Kernels write the lowest float for a masked score that the specification gives as -Inf.
            lowest = np.finfo(want.dtype).min
            unlike = (np.maximum(a, lowest) != np.maximum(b, lowest)) & ~(np.isnan(a) & np.isnan(b))
            if (unlike & ~finite & (np.isfinite(a) if self.extreme else True)).any():
                return Gap(math.inf, float(np.mean(unlike)), "NaN or Inf in other places")
            a, errors = a[finite], errors[finite]
        return self._between_finite(errors, np.abs(a), want) if a.size else Gap()

    def _between_finite(self, errors: Array, magnitudes: Array, want: Array) -> Gap:
        """Overwrites both arrays: for inner tensors, each pass and each copy counts."""
        rtol = self._rtol(want)
        if self.atol is None:
            floor = _SQUASHED_ROUNDINGS * self.rounding_for(want) / (rtol or 1) if self.squashed else 0.0
            smallest = float(np.finfo(want.dtype).tiny)
            scale = max(_typical(magnitudes), floor, smallest)
            if self.acceptance.metric == "norm" and self.rtol is None:
                return _overall(errors, magnitudes, scale)
            errors /= np.add(magnitudes, scale, out=magnitudes)
        elif rtol:  # The same as numpy's allclose.
            errors = np.where(errors > 0, errors / (magnitudes + self.atol / rtol), 0)
        peak = float(errors.max())
        return Gap(math.inf, math.inf) if math.isnan(peak) else Gap(peak, _total(errors) / errors.size)

    def is_blind(self, value: Any) -> bool:
        """Tell whether damage could hide behind a value that is discrete, empty, constant or saturated."""
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return all(map(self.is_blind, value))
        if not is_float(value):
            return True
        sample = value.ravel()[:: value.size // 20011 + 1].astype(float)
        finite = sample[np.isfinite(sample)]
        if 2 * finite.size <= sample.size:
            return True
        if finite.size > 1 and finite.std() <= 1e-3 * abs(finite.mean()):
            return True
        slack = 1e-3 if self.squashed else 0.0
        stuck = (np.abs(finite) <= slack) | (np.abs(np.abs(finite) - 1) <= slack)
        if finite.size >= 8:
            stuck |= (finite == finite.min()) | (finite == finite.max())
        if stuck.mean() >= _SATURATED_SHARE:
            return bool((1 - stuck.mean()) * value.size < _ENOUGH_LIVE)
        return bool(np.all((finite == np.rint(finite)) & (np.abs(finite) < 1e5)))


@dataclass(frozen=True)
class Tolerances:
    """The tolerance of each tensor in one comparison."""

    options: CheckOptions
    foreign: bool = False
    acceptance: Acceptance = EQUAL
    extreme: bool = False  # The inputs are an edge case, on which the source itself may overflow.

    @property
    def is_strict(self) -> bool:
        """The user's own tolerance is never stretched."""
        return self.options.rtol is not None or self.options.atol is not None

    def of(self, flow: Flow, name: str) -> Tolerance:
        rounding = max(flow.rounding.get(name, 0.0), self.acceptance.rounding)
        rtol, atol = self.options.rtol, self.options.atol
        return Tolerance(rounding, name in flow.squashed, rtol, atol, self.acceptance, self.extreme)

    def agree(self, flow: Flow, name: str, want: Any, got: Any) -> bool:
        """The user's tolerance is chosen for ordinary data, so on extremes the automatic one will do too."""
        tolerance = self.of(flow, name)
        agrees = tolerance.gap(want, got).peak <= tolerance.limit(want)
        return agrees or (self.extreme and self.is_strict and self.automatic.agree(flow, name, want, got))

    @property
    def automatic(self) -> Tolerances:
        return replace(self, options=replace(self.options, rtol=None, atol=None))


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def is_void(value: Any) -> bool:
    """Tell whether a value holds nothing to compare: it is empty, or all NaN."""
    if isinstance(value, list):
        return all(map(is_void, value))
    if not isinstance(value, np.ndarray):
        return False
    return not value.size or (is_float(value) and bool(np.isnan(value.flat[0]) and np.isnan(value).all()))


def largest_finite(value: Array) -> float:
    magnitudes = np.abs(value)
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def _bits(value: Array) -> Array:
    return value.view(f"u{value.itemsize}")


def _distances(a: Array, b: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        differences: Array = a - b
    return np.abs(differences, out=differences)


def _total(values: Array) -> float:
    """numpy adds in pairs, so float32 is exact enough, and several times faster, unless it overflows."""
    with np.errstate(over="ignore"):
        total = float(values.sum())
    return total if total < math.inf else float(values.sum(dtype=float))


def _is_discrete(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not is_float(value)


def _overall(errors: Array, magnitudes: Array, scale: float) -> Gap:
    """Judge by the relative L2 distance: with every weight rounded, single elements stray much further."""
    relative = errors / (magnitudes + scale)
    ordinary = magnitudes <= _SENTINEL * scale
    size = max(float(np.linalg.norm(magnitudes[ordinary].astype(float))), scale)
    distance = float(np.linalg.norm(errors[ordinary].astype(float))) / size
    return Gap(max(distance, float(relative.max()) / 10), float(relative.mean(dtype=float)))


def _typical(magnitudes: Array) -> float:
    """Return the mean of the magnitudes that are neither zero nor a mask's fill value."""
    if magnitudes.max() >= _SENTINEL * 0.9:
        ordered = np.sort(magnitudes[magnitudes > 0]).astype(float)
        leaps = np.flatnonzero((ordered[1:] >= _SENTINEL * 0.9) & (ordered[1:] > 30 * ordered[:-1]))
        magnitudes = ordered[: leaps[0] + 1] if leaps.size else ordered
    return _total(magnitudes) / max(int(np.count_nonzero(_bits(magnitudes))), 1)


def _unlike(words: str) -> Gap:
    return Gap(math.inf, math.inf, words)


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{'string' if value.dtype == object else value.dtype}{list(value.shape)}"
    return "nothing" if value is None else "a map" if isinstance(value, dict) else "a sequence"
