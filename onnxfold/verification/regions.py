"""Compare two models piece by piece, each piece on the source's own inner values.

Rounding cannot build up this way, so a chaotic or quantized model is judged as sharply as any other.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnxfold.ir import Array, dtypes
from onnxfold.verification.measure import Gap
from onnxfold.verification.nudging import allowance, nudge
from onnxfold.verification.pairing import Pairing
from onnxfold.verification.probes import taps
from onnxfold.verification.runtime import RunError, Values

_DRAWS = 2
_UNSTEADY = 0.05  # The mean movement past which agreeing with a region's movement proves nothing.
_RENAMED = 1e-2  # A smaller difference is damage, not a name that was used again.
_MERGES = 2


class Regions:
    """A region computes one of `names` from the nearest others. Only those that lead to `standing` count."""

    def __init__(self, pairing: Pairing, names: Sequence[str], standing: Sequence[str]) -> None:
        self._pairing, self._standing = pairing, set(standing)
        computed = pairing.source.flow.parents.keys() & pairing.candidate.flow.parents.keys()
        arrays = (
            n
            for n in names
            if isinstance(pairing.want[n], np.ndarray) and isinstance(pairing.got[n], np.ndarray)
        )
        self._cuts = [name for name in arrays if name in computed]
        cut = set(self._cuts)
        # Sequences, maps and constants cannot be fed in, and are only read.
        self._ends = [name for name in standing if name not in cut]
        self.count = len(self._cuts) + len(self._ends)
        self.unsteady: list[str] = []

    def faults(self) -> dict[str, Gap]:
        """Return the regions that differ by more than rounding, in order."""
        first = faults = self._faults(self._cuts)
        if not self._pairing.foreign:
            return first
        # Another tool may have given a name other contents: join its region to the following ones.
        flow, outputs = self._pairing.candidate.flow, self._pairing.outputs
        cuts = self._cuts
        for _ in range(_MERGES):
            if not faults or any(
                name in outputs and not flow.above([name]) & faults.keys() for name in faults
            ):
                break
            if next(iter(first.values())).peak < _RENAMED:
                break
            sighted = {name for name in cuts if not self._pairing.is_blind(name)} - faults.keys()
            joined = (faults.keys() | flow.below(faults, stop_at=sighted)) - sighted - set(outputs)
            seen_later = flow.above(
                name for name in cuts if name not in joined and not self._pairing.is_blind(name)
            )
            if not faults.keys() & joined <= seen_later:
                break
            cuts = [name for name in cuts if name not in joined]
            faults = self._faults(cuts)
        if not faults:
            return {}
        causes = flow.above(faults) | faults.keys()
        return {name: gap for name, gap in first.items() if name in causes} or faults

    def _faults(self, cuts: Sequence[str]) -> dict[str, Gap]:
        pairing = self._pairing
        try:
            computed = self._run_candidate(cuts)
        except RunError:
            cuts = [
                name
                for name in cuts
                if pairing.want[name].shape == pairing.got[name].shape or name in pairing.outputs
            ]
            computed = self._run_candidate(cuts)
        gaps = {name: pairing.gap(name, value) for name, value in computed.items()}
        suspects = [
            name for name in pairing.gaps if name in gaps and gaps[name].peak > pairing.tolerance(name)
        ]
        moved = self._movement(cuts, suspects) if suspects else {}
        faults = {}
        self.unsteady = []
        for name in suspects:
            margin = allowance(pairing.rounding(name)).margin
            tolerance, gap = pairing.tolerance(name), gaps[name]
            # The mean tells a few flipped roundings from a step that every element takes.
            if (
                gap.peak > tolerance + margin * moved[name].peak
                or gap.mean > tolerance + margin * moved[name].mean
            ):
                faults[name] = gap
            elif gap.mean > _UNSTEADY and np.size(pairing.want[name]) > 1 / _UNSTEADY:
                self.unsteady.append(name)
        return faults

    def _run_candidate(self, cuts: Sequence[str]) -> Values:
        pairing = self._pairing
        fed = {name: pairing.want[name].astype(pairing.got[name].dtype, copy=False) for name in cuts}
        names = [name + taps.OWN if name in fed else name for name in [*cuts, *self._ends]]
        names = [name for name in names if name.removesuffix(taps.OWN) in self._standing]
        session = pairing.candidate.session(taps.cut_at(pairing.candidate.proto, _types(fed), names))
        return _by_plain_name(session.run(pairing.feed | fed, names))

    def _movement(self, cuts: Sequence[str], suspects: Sequence[str]) -> dict[str, Gap]:
        """Measure how far these regions of the source move when their inputs are nudged, both ways."""
        pairing, source = self._pairing, self._pairing.source
        fed = {name: pairing.want[name] for name in cuts}
        read = source.flow.above(suspects, stop_at=fed)
        feed = pairing.feed | fed
        names = [name + taps.OWN if name in fed else name for name in suspects]
        session = source.session(taps.cut_at(source.proto, _types(fed), names))
        moved = dict.fromkeys(suspects, Gap())
        for draw in range(2 * _DRAWS):
            sign = (-1) ** draw
            nudged = {
                n: nudge(feed[n], allowance(pairing.rounding(n)).nudge, draw // 2, sign)
                for n in read
                if n in feed
            }
            session.rewind()
            for name, value in _by_plain_name(session.run(feed | nudged, names)).items():
                gap = pairing.gap(name, value)
                moved[name] = Gap(max(moved[name].peak, gap.peak), max(moved[name].mean, gap.mean))
        return moved


def _types(arrays: Mapping[str, Array]) -> dict[str, int]:
    return {name: dtypes.from_numpy(array.dtype) for name, array in arrays.items()}


def _by_plain_name(values: Values) -> Values:
    return {name.removesuffix(taps.OWN): value for name, value in values.items()}
