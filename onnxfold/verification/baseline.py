"""What all comparisons with one source have in common, worked out once."""

from __future__ import annotations

from functools import cached_property

from onnxfold.verification.diagnose.pairing import Tolerances, Trace
from onnxfold.verification.inputs.search import Case
from onnxfold.verification.messages import CheckSetup
from onnxfold.verification.probes.ranges import ranges_on
from onnxfold.verification.reference import Reference
from onnxfold.verification.runtime import Runtime


class Baseline:
    def __init__(self, setup: CheckSetup, reference: Reference, runtime: Runtime) -> None:
        self.setup, self.reference, self.runtime = setup, reference, runtime
        self._trace: tuple[Case, Trace] | None = None

    def look_ahead(self) -> None:
        """Use the wait for the first candidate."""
        _ = self.reference.edge_cases
        if self.blind:
            self.trace(self.blind[0])
        if self.setup.acceptance.rounding:
            _ = self.ranges

    @cached_property
    def blind(self) -> list[Case]:
        """Runs whose insides must be compared: one for each path on which an output never shows much."""
        flow, tolerances = self.reference.source.flow, Tolerances(self.setup.options)
        computed = [name for name in self.reference.outputs if name in flow.parents]
        if not self.reference.branches:  # Else one node may hold much.
            computed = [name for name in computed if not flow.parents.keys().isdisjoint(flow.parents[name])]
        paths: dict[object, list[Case]] = {}
        for case in self.reference.cases:
            paths.setdefault(case.taken, []).append(case)
        return [
            cases[min(1, len(cases) - 1)]  # The second has the larger batch.
            for cases in paths.values()
            if any(all(tolerances.of(flow, n).is_blind(c.outputs[n]) for c in cases[:2]) for n in computed)
        ]

    @cached_property
    def ranges(self) -> dict[str, float]:
        ranges: dict[str, float] = {}
        for case in self.reference.cases:
            for name, largest in ranges_on(self.reference.source, case.feed).items():
                ranges[name] = max(largest, ranges.get(name, 0.0))
        return ranges

    def trace(self, case: Case) -> Trace:
        """Only the latest is kept, as one can be large."""
        if self._trace is None or self._trace[0] is not case:
            self._trace = None
            reference = self.reference
            self._trace = case, Trace(reference.source, case.feed, reference.outputs, case.is_quick)
        return self._trace[1]
