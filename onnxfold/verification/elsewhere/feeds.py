"""The runs that a candidate makes in another runtime."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfold.runtimes import RunError, Values
from onnxfold.verification.inputs.search import Case
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import is_float

_MOST_GENERATED = 6
_FEWEST_LEVELS = 16  # An input with fewer different values is a mask, a setting or too small for a pattern.


def cases_for(reference: Reference) -> list[Case]:
    """Return the user's runs; else two sizes, each other path and setting, and one run on patterns."""
    cases = [case for case in reference.cases if case is not reference.overriding]
    if reference.search is None:
        return cases
    chosen = cases[:2]
    for case in cases[2:]:
        if all(case.taken != other.taken for other in chosen) or (case.spec and case.spec.choices):
            chosen.append(case)
    del chosen[_MOST_GENERATED:]
    return [*chosen, *filter(None, [_on_patterns(reference, cases[0].feed)])]


def _on_patterns(reference: Reference, noise: Values) -> Case | None:
    random, pins = np.random.default_rng(reference.setup.options.seed), reference.setup.edits.pin
    changed = {name: patterned(x, random) for name, x in noise.items() if name not in pins and _has_levels(x)}
    try:
        case = reference.run(noise | changed) if changed else None
    except RunError:
        return None
    return case if case and all(np.isfinite(y).all() for y in case.outputs.values() if is_float(y)) else None


def patterned(noise: Any, random: np.random.Generator) -> Any:
    """Give each place along each axis a level of its own, within the same range.

    Noise is alike everywhere, so after a pool it hardly shows that channels or places were mixed up.
    """
    values = noise.astype(float)
    low, high = values.min(), values.max()
    for axis, size in enumerate(values.shape):
        walk = np.cumsum(random.standard_normal(size)) / np.sqrt(size) + random.standard_normal(size) / 2
        values = values + 2 * noise.std(dtype=float) * walk.reshape(-1, *[1] * (values.ndim - axis - 1))
    return np.interp(values, (values.min(), values.max()), (low, high)).astype(noise.dtype)


def _has_levels(value: Any) -> bool:
    is_signal = is_float(value) or getattr(value, "dtype", None) == np.uint8
    return is_signal and np.isfinite(value).all() and len(np.unique(value.ravel()[:1000])) >= _FEWEST_LEVELS
