"""Look inside two models whose outputs differ, or could hide a difference, on one feed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfold.ir import Array, dtypes
from onnxfold.runtimes import RunError, Values
from onnxfold.verification.diagnose.pairing import Pairing
from onnxfold.verification.diagnose.perturbation import allowance, is_exact, perturb
from onnxfold.verification.diagnose.regions import RegionComparison
from onnxfold.verification.probes import taps
from onnxfold.verification.tolerance import Gap, is_float, is_void, largest_finite
from onnxfold.verification.verdict import Status

_CANCELLED_ROUNDINGS = 8


@dataclass(frozen=True)
class Diagnosis:
    status: Status
    tensor: str | None = None
    detail: str = ""
    compared: int = 0  # Inner tensors that hold something.
    regions: int = 0  # How many were compared on their own, if that was needed.


def diagnose(pairing: Pairing) -> Diagnosis:
    """Raises RunError if either model does not run with its probes."""
    gaps = pairing.gaps
    inner = sum(not is_void(pairing.want[name]) for name in gaps.keys() - set(pairing.outputs))
    standing, healed = _differences(pairing)
    if not standing:
        return Diagnosis("verified", compared=inner)
    first = Diagnosis("mismatch", standing[0], str(gaps[standing[0]]), inner)
    if pairing.is_strict:
        return first
    regions = RegionComparison(pairing, [name for name in gaps if name not in healed], standing)
    try:
        faults = regions.faults()
    except RunError:
        return first
    for name, gap in faults.items():
        return Diagnosis("mismatch", name, str(gap), inner)
    for name in _unexplained(pairing, standing, healed):
        return Diagnosis("mismatch", name, f"{gaps[name]}, more than rounding explains", inner)
    for name in regions.unsteady:
        return Diagnosis("unverified", name, "rounding alone moves it too far to judge", inner)
    return Diagnosis("verified", compared=inner, regions=regions.count)


def diagnose_extremes(pairing: Pairing, exact_inputs: bool) -> Diagnosis:
    """Diagnose a run on edge values, where the source is often ill conditioned.

    A region is at fault only if its error is more than cancellation in it explains, and more than the
    source moves when all before it is perturbed. Exact values that cross a step have no excuse.
    """
    gaps = pairing.gaps
    standing, healed = _differences(pairing)
    if not standing:
        return Diagnosis("verified")
    for name in _moved_steps(pairing, standing) if exact_inputs else ():
        return Diagnosis("mismatch", name, str(gaps[name]))
    regions = RegionComparison(pairing, [name for name in gaps if name not in healed], standing)
    faults = {
        name: gap
        for name, gap in regions.faults().items()
        if not _is_cancellation(pairing, name, regions.values[name])
    }
    moved = _movement(pairing, list(faults)) if faults else {}
    for name, gap in faults.items():
        if gap.peak > allowance(pairing.rounding(name)).margin * moved[name].peak:
            return Diagnosis("mismatch", name, str(gap))
    return Diagnosis("verified", regions=regions.count)


def _differences(pairing: Pairing) -> tuple[list[str], set[str]]:
    """Return the differing tensors that count, and those after which the models agree again."""
    want, got, gaps = pairing.want, pairing.got, pairing.gaps
    differing = [name for name in gaps if gaps[name].peak > pairing.limit(name)]
    if pairing.foreign and set(pairing.outputs).isdisjoint(differing):
        # Equal names on tensors of another shape are a coincidence.
        differing = [name for name in differing if _shape(want[name]) == _shape(got[name])]
    healed = pairing.healed(differing, gaps.keys() - set(differing))
    return [name for name in differing if name not in healed], healed


def _moved_steps(pairing: Pairing, standing: Sequence[str]) -> Iterator[str]:
    """Yield the steps at which the models part, though no learned layer has made the values inexact."""
    flow, want = pairing.source.flow, pairing.want
    later = flow.below(standing)
    for name in standing:
        if name in pairing.after_step and name not in later:
            layers = (flow.above([name]) | {name}) & flow.layers
            is_early = all(layer in want and is_exact(want[layer]) for layer in layers)
            if is_early and not _is_cancellation(pairing, name, pairing.got[name]):
                yield name


def _is_cancellation(pairing: Pairing, name: str, got: Any) -> bool:
    """Tell whether an error is a few roundings of the largest number in its region."""
    want = pairing.want[name]
    if not (is_float(want) and is_float(got)) or want.shape != got.shape:
        return False
    known = pairing.feed | pairing.want
    region: list[Any] = [
        known.get(other) for other in pairing.source.flow.above([name], stop_at=pairing.gaps)
    ]
    largest = max((largest_finite(value) for value in region if is_float(value)), default=0.0)
    error = np.abs(want.astype(float) - got).max(initial=0, where=np.isfinite(want))
    return bool(error <= _CANCELLED_ROUNDINGS * pairing.rounding(name) * largest)


def _unexplained(pairing: Pairing, standing: Sequence[str], healed: set[str]) -> Iterator[str]:
    """Yield tensors where small errors first grow large, though rounding does not in the source.

    A dropped epsilon is such an error: it is tiny in its own region, and decisive in the next.
    """
    flow, gaps = pairing.source.flow, pairing.gaps
    allowed = {name: allowance(pairing.source_rounding(name)) for name in standing}
    rooms = {name: pairing.acceptance.accumulation or allowed[name].accumulation for name in standing}
    large = [name for name in standing if gaps[name].peak > rooms[name] * pairing.limit(name)]
    # A flip that one reader hides still shows in another, and then lies in that one's region.
    beside = flow.below(healed & pairing.after_step, stop_at=gaps.keys() - healed)
    flipped = [name for name in standing if name in pairing.after_step or name in beside]
    excused = flow.below([*large, *flipped]) | set(flipped)
    frontier = [name for name in large if name not in excused]
    if pairing.acceptance.rounding:  # Lost precision counts where it reaches an output, or hides behind one.
        telling = [name for name in large if name in pairing.outputs or pairing.is_last_to_see(name)]
        frontier = [name for name in frontier if name in flow.above(telling) or name in telling]
    if not frontier:
        return
    moved = _movement(pairing, frontier)
    yield from (name for name in frontier if gaps[name].peak > allowed[name].margin * moved[name].peak)


def _movement(pairing: Pairing, names: Sequence[str]) -> dict[str, Gap]:
    """Measure how far tensors of the source move when all before them is perturbed."""
    source = pairing.source
    before = (source.flow.above(names) | set(names)) & source.flow.parents.keys()
    inner = {name: value for name, value in pairing.want.items() if name in before and is_float(value)}
    types = {name: dtypes.from_numpy(value.dtype) for name, value in inner.items()}
    session = source.session(taps.perturbed_at(source.proto, types, names))
    moved = dict.fromkeys(names, Gap())
    for draw in range(2):
        feed: Values = {}
        for number, (name, value) in enumerate((pairing.feed | inner).items()):
            perturbed = perturb(value, allowance(pairing.source_rounding(name)).share, 2 * number + draw)
            feed |= {name + taps.STEP: _step(value, perturbed)} if name in inner else {name: perturbed}
        session.rewind()
        values = session.run(feed, names)
        moved = {name: max(moved[name], pairing.gap(name, values[name])) for name in names}
    return moved


def _step(value: Array, perturbed: Array) -> Array:
    step = np.asarray(np.subtract(perturbed, value, dtype=np.result_type(value, np.float32)))
    step[np.isnan(step)] = 0
    return step.astype(value.dtype, copy=False)


def _shape(value: Any) -> object:
    return getattr(value, "shape", None)
