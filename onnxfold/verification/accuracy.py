"""How far a lossy model's outputs are from the true ones, in figures that people know."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxfold.ir import Array
from onnxfold.runtimes import Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.acceptance import Budget, limit_of
from onnxfold.verification.verdict import Accuracy, OutputAccuracy

_MASKED = 1e4  # Masks put -1e4, -1e9 or the lowest float among ordinary numbers, and would drown them.
_PIECE = 1 << 18


class Distance(NamedTuple):
    """One output on one sample. `error` is infinite where shapes or the places of NaN and Inf differ."""

    error: float
    cosine: float | None = None
    agreed: int = 0  # Of the `choices` of a class or a label.
    choices: int = 0
    exposure: float = 0.0  # The error that a like sample might have, if a search has estimated that.


Distances = Mapping[str, Distance | None]  # None where an output holds nothing to compare.


def distances(want: Values, got: Values, names: Iterable[str]) -> Distances:
    return {name: distance(want[name], got[name]) for name in names}


def distance(want: Any, got: Any) -> Distance | None:
    """The error is the relative L2 distance; for labels and indices, the share that differs."""
    if not isinstance(want, np.ndarray):
        (layout, want), (other, got) = _joined(want), _joined(got)
        if layout != other:
            return Distance(math.inf)
    if not isinstance(got, np.ndarray) or want.shape != got.shape:
        return Distance(math.inf)
    if not want.size:
        return None
    if not (_is_quantity(want) and _is_quantity(got)):
        agreed = int(np.count_nonzero(want == got))
        return Distance(1 - agreed / want.size, None, agreed, want.size)
    found = _between_numbers(want.reshape(-1), got.reshape(-1))
    axis = 1 if want.ndim > 3 else -1  # The classes of an image are its channels.
    if found is None or not want.ndim or want.shape[axis] < 2:
        return found
    same = want.argmax(axis) == got.argmax(axis)
    return found._replace(agreed=int(np.count_nonzero(same)), choices=same.size)


def _is_quantity(array: Array) -> bool:
    """Narrow integers are pixels or samples."""
    return array.dtype.kind == "f" or (array.dtype.kind in "iu" and array.itemsize <= 2)


def _joined(value: Any) -> tuple[object, Array]:
    """Return the layout of a sequence, and its contents as one array. Maps become rows."""
    items = [] if value is None else value if isinstance(value, list) else [value]
    if items and all(isinstance(item, dict) and item.keys() == items[0].keys() for item in items):
        keys = sorted(items[0])
        return keys, np.array([[item[key] for key in keys] for item in items])
    return [np.shape(item) for item in items], np.concatenate(
        [np.ravel(item) for item in items] or [np.zeros(0)]
    )


def _between_numbers(want: Array, got: Array) -> Distance | None:
    sums, count = np.zeros(4), 0
    for start in range(0, want.size, _PIECE):
        a, b = (side[start : start + _PIECE].astype(np.float64) for side in (want, got))
        if not (np.abs(a).max() < _MASKED and np.isfinite(b).all()):
            with np.errstate(invalid="ignore"):
                is_fill = (a <= -_MASKED) & ((a == b) | (np.maximum(a, b) < -1e30))
                ordinary = ~(is_fill | (np.isinf(a) & (a == b)) | (np.isnan(a) & np.isnan(b)))
            a, b = a[ordinary], b[ordinary]
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                return Distance(math.inf)
        sums += a @ a, b @ b, a @ b, (a - b) @ (a - b)
        count += a.size
    size, other, product, gap = sums.tolist()
    if not count:
        return None
    if not size or not other:
        return Distance(1.0 if size else math.inf if other else 0.0)
    return Distance(math.sqrt(gap / size), min(product / math.sqrt(size) / math.sqrt(other), 1.0))


def accuracy_of(samples: Sequence[Distances], budget: Budget, generated: bool) -> Accuracy:
    outputs = []
    for name in samples[0] if samples else ():
        if found := [each for sample in samples if (each := sample[name]) is not None]:
            errors = [each.error for each in found]
            cosines = [each.cosine for each in found if each.cosine is not None]
            choices = sum(each.choices for each in found)
            top1 = sum(each.agreed for each in found) / choices if choices else None
            cosine = sum(cosines) / len(cosines) if cosines else None
            outputs.append(
                OutputAccuracy(
                    name, sum(errors) / len(errors), max(errors), cosine, top1, limit_of(budget, name)
                )
            )
    return Accuracy(len(samples), generated, tuple(outputs))
