"""Compare two models piece by piece, each piece on the source's own inner values.

Rounding cannot build up this way, so a chaotic or quantized model is judged as sharply as any other.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnxfold.ir import Array, dtypes
from onnxfold.runtimes import RunError, Values
from onnxfold.verification.diagnose.pairing import Pairing
from onnxfold.verification.diagnose.perturbation import allowance, perturb
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.untouched import untouched
from onnxfold.verification.tolerance import Gap

_DRAWS = 2
_UNSTEADY = 0.05  # The mean movement past which agreeing with a region's movement proves nothing.
_RENAMED = 1e-2  # A smaller difference is damage, not a name that was used again.
_MERGES = 2
_FLIP_MARGIN = 4  # A flip is as large as the one that a perturbation causes, only rarer or more common.


class RegionComparison:
    """A region computes one of `names` from the nearest others. Only those that lead to `standing` count."""

    def __init__(self, pairing: Pairing, names: Sequence[str], standing: Sequence[str]) -> None:
        self._pairing, self._standing = pairing, set(standing)
        computed = pairing.source.flow.parents.keys() & pairing.candidate.flow.parents.keys()
        want, got = pairing.want, pairing.got
        arrays = (n for n in names if isinstance(want[n], np.ndarray) and isinstance(got[n], np.ndarray))
        self._cuts = [name for name in arrays if name in computed]
        cut = set(self._cuts)
        # Sequences, maps and constants cannot be fed in, and are only read.
        self._ends = [name for name in standing if name not in cut]
        self.count = len(self._cuts) + len(self._ends)
        self.unsteady: list[str] = []
        self.values: Values = {}  # What the candidate's regions computed.

    def faults(self) -> dict[str, Gap]:
        """Return the regions that differ by more than rounding, in order."""
        first = faults = self._faults(self._cuts)
        flow, cuts = self._pairing.candidate.flow, self._cuts
        # Another tool may have given a name other contents: join its region to the following ones.
        for _ in range(_MERGES if self._pairing.foreign else 0):
            if not faults or next(iter(first.values())).peak < _RENAMED:
                break
            sighted = {name for name in cuts if name not in faults and not self._pairing.is_blind(name)}
            following = flow.below(faults, stop_at=sighted)
            witnesses = following & sighted
            if not faults.keys() <= flow.above(witnesses) - set(self._pairing.outputs):
                break
            joined = (faults.keys() | following) - witnesses - set(self._pairing.outputs)
            cuts = [name for name in cuts if name not in joined]
            faults = self._faults(cuts, witnesses)
        causes = flow.above(faults) | faults.keys()
        return {name: gap for name, gap in first.items() if name in causes} or faults

    def _faults(self, cuts: Sequence[str], witnesses: Collection[str] = ()) -> dict[str, Gap]:
        """`witnesses` must agree outright: perturbing could excuse the very difference in question."""
        pairing = self._pairing
        try:
            computed = self._run_candidate(cuts)
        except RunError:
            cuts = [n for n in cuts if pairing.want[n].shape == pairing.got[n].shape or n in pairing.outputs]
            computed = self._run_candidate(cuts)
        self.values = computed | self.values
        gaps = {name: pairing.gap(name, value) for name, value in computed.items()}
        suspects = [name for name in pairing.gaps if name in gaps and gaps[name].peak > pairing.limit(name)]
        fed = pairing.feed.keys() | set(cuts)
        movable = [name for name in suspects if name not in witnesses and not self._is_same_step(name, fed)]
        moved = dict.fromkeys(suspects, Gap()) | (self._movement(cuts, movable) if movable else {})
        faults = {}
        self.unsteady = []
        for name in suspects:
            margin = allowance(pairing.rounding(name)).margin
            tolerance, gap = pairing.limit(name), gaps[name]
            # The mean tells a few flipped roundings from a step that every element takes.
            peak_margin = min(margin, _FLIP_MARGIN) if name in pairing.after_step else margin
            if (
                gap.peak > tolerance + peak_margin * moved[name].peak
                or gap.mean > tolerance + margin * moved[name].mean
            ):
                faults[name] = gap
            elif gap.mean > _UNSTEADY and not self._may_be_one_flip(name):
                self.unsteady.append(name)
        return faults

    def _is_same_step(self, name: str, fed: set[str]) -> bool:
        """Nothing can flip where both models give the same data straight to the same rounding node."""
        ours, theirs = self._pairing.source.flow, self._pairing.candidate.flow
        op = ours.steps.get(name)
        is_alike = op is not None and op == theirs.steps.get(name) and not self._pairing.acceptance.rounding
        return is_alike and ours.parents[name] == theirs.parents[name] and fed.issuperset(ours.parents[name])

    def _may_be_one_flip(self, name: str) -> bool:
        """In a tensor of few elements, a single flip is already a large share."""
        value = self._pairing.want[name]
        return (
            name in self._pairing.after_step and isinstance(value, np.ndarray) and value.size <= 1 / _UNSTEADY
        )

    def _run_candidate(self, cuts: Sequence[str]) -> Values:
        pairing = self._pairing
        fed = {name: pairing.want[name].astype(pairing.got[name].dtype, copy=False) for name in cuts}
        ends = [name for name in [*cuts, *self._ends] if name in self._standing]
        has_same_types = all(fed[name].dtype == pairing.want[name].dtype for name in cuts)
        same = untouched(pairing.source, pairing.candidate, ends, fed) if has_same_types else ()
        names = [name + taps.OWN if name in fed else name for name in ends if name not in same]
        if not names:
            return {}
        session = pairing.candidate.session(taps.cut_at(pairing.candidate.proto, _types(fed), names))
        return _by_plain_name(session.run(pairing.feed | fed, names))

    def _movement(self, cuts: Sequence[str], suspects: Sequence[str]) -> dict[str, Gap]:
        """Measure how far these regions of the source move when their inputs are perturbed, both ways."""
        pairing, source = self._pairing, self._pairing.source
        fed = {name: pairing.want[name] for name in cuts}
        read = source.flow.above(suspects, stop_at=fed)
        feed = pairing.feed | fed
        names = [name + taps.OWN if name in fed else name for name in suspects]
        session = source.session(taps.cut_at(source.proto, _types(fed), names))
        shares = {name: allowance(pairing.rounding(name)).share for name in read if name in feed}
        moved = dict.fromkeys(suspects, Gap())
        for draw in range(2 * _DRAWS):
            sign = (-1) ** draw
            perturbed = {n: perturb(feed[n], share, draw // 2, sign) for n, share in shares.items()}
            session.rewind()
            for name, value in _by_plain_name(session.run(feed | perturbed, names)).items():
                gap = pairing.gap(name, value)
                moved[name] = Gap(max(moved[name].peak, gap.peak), max(moved[name].mean, gap.mean))
        return moved


def _types(arrays: Mapping[str, Array]) -> dict[str, int]:
    return {name: dtypes.from_numpy(array.dtype) for name, array in arrays.items()}


def _by_plain_name(values: Values) -> Values:
    return {name.removesuffix(taps.OWN): value for name, value in values.items()}
