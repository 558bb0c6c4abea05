"""Load and run a candidate as its users will: with onnxruntime's own optimizer on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from onnxfold.runtimes import RunError, Values
from onnxfold.verification.check import IfLost
from onnxfold.verification.compare.edges import Fault
from onnxfold.verification.compare.parts import ModelPair
from onnxfold.verification.inputs.search import Case
from onnxfold.verification.probes.model import ProbeSession
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import Tolerances

KIND = "default session options"
_SOURCE = f"{KIND} on the source"
_GROSS = 100  # Tolerances. The optimizer fuses the two models in different ways, which round differently.


class DefaultSession:
    """A fault counts only where the source works under these options, so it is loaded only then."""

    def __init__(self, reference: Reference, pair: ModelPair, tolerances: Tolerances, label: str) -> None:
        self._reference, self._candidate, self._outputs = reference, pair.candidate, pair.outputs
        self._tolerances, self._label = tolerances, label
        self.ran = False

    def first_fault(
        self, cases: Sequence[tuple[str, Case]], is_chaotic: bool, lost: Mapping[str, bool]
    ) -> Fault | None:
        """Each case comes with words for it. `lost` is as in `CheckSetup`."""
        if KIND in lost:
            crashed = lost[KIND] and _SOURCE not in lost and all(self._on_source(c) for _, c in cases)
            return Fault(f"with {KIND}, {self._label} crashes onnxruntime") if crashed else None
        with self._reference.risking(IfLost(trying=KIND)):
            try:
                session = self._candidate.session(level="all")
            except RunError as error:
                if error.exhausted or self._source is None:
                    return None
                return Fault(f"with {KIND}, {self._label} does not load: {error}")
            for words, case in cases:
                if fault := self._fault_on(case, session, is_chaotic):
                    return fault._replace(reason=f"with {KIND}{words}, {fault.reason}")
        return None

    def _fault_on(self, case: Case, session: ProbeSession, is_chaotic: bool) -> Fault | None:
        try:
            got = session.run(case.feed, self._outputs, self._reference.run_seconds)
        except RunError as error:
            if error.exhausted or not self._on_source(case):
                return None
            return Fault(f"{self._label} does not run where the other does: {error}")
        self.ran = True
        source = self._reference.source
        if is_chaotic or source.random_nodes:
            return None
        flow = source.flow
        stepped = flow.steps.keys() | flow.below(flow.steps)
        for name in self._outputs:
            tolerance, want = self._tolerances.of(flow, name), case.outputs[name]
            gap = tolerance.gap(want, got[name])
            if name not in stepped and gap.peak > _GROSS * tolerance.limit(want):
                theirs = self._on_source(case)
                if theirs and self._tolerances.agree(flow, name, want, theirs[name]):
                    return Fault(f"the output {name!r} has {gap}", name)
        return None

    @cached_property
    def _source(self) -> ProbeSession | None:
        try:
            with self._reference.risking(IfLost(trying=_SOURCE)):
                return self._reference.source.session(level="all")
        except RunError:
            return None

    def _on_source(self, case: Case) -> Values | None:
        if self._source is None:
            return None
        try:
            with self._reference.risking(IfLost(trying=_SOURCE)):
                return self._source.run(case.feed, self._outputs, self._reference.run_seconds)
        except RunError:
            return None
