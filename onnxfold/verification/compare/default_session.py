"""Load and run a candidate as its users will: with onnxruntime's own optimizer on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from threading import Event, Thread

from onnxfold.runtimes import RunError, Values
from onnxfold.verification.check import CheckSetup, IfLost
from onnxfold.verification.compare.edges import Fault
from onnxfold.verification.inputs.search import Case
from onnxfold.verification.probes.model import ModelUnderTest, ProbeSession
from onnxfold.verification.probes.weights import LARGE_BYTES
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import Tolerances
from onnxfold.worker import default_memory

KIND = "default session options"
_SOURCE = f"{KIND} on the source"
_UNFOLDED = f"the folding of large weights under {KIND}, which needs a larger --check-memory"
_LONG_SECONDS = 0.3  # Such a run keeps all cores busy by itself, and may need much memory.
_GROSS = 100  # Tolerances. The optimizer fuses the two models in different ways, which round differently.


def _has_room_to_fold(model: ModelUnderTest, setup: CheckSetup) -> bool:
    """Folded weights let the optimizer fuse more, so they are done without only where they cannot fit."""
    needed = model.computed_weights.folded
    if needed < LARGE_BYTES:
        return True
    return needed < (setup.options.check_memory or default_memory()) and setup.lost.get(KIND) is not False


class DefaultSession:
    """A fault counts only where the source works under these options, so it is loaded only then."""

    def __init__(
        self,
        reference: Reference,
        candidate: ModelUnderTest,
        outputs: Sequence[str],
        tolerances: Tolerances,
        label: str,
    ) -> None:
        self._reference, self._candidate, self._outputs = reference, candidate, outputs
        self._tolerances, self._label = tolerances, label
        self._folds = _has_room_to_fold(candidate, reference.setup)
        self.kind = KIND if self._folds else f"{KIND}, but for the folding of large weights"
        self.not_covered = [] if self._folds else [_UNFOLDED]
        self.ran = False
        self._session: ProbeSession | None = None
        self._ahead: Thread | None = None
        self._pending: list[Case] = []
        self._has_room = Event()
        self._results: dict[int, Values] = {}

    @contextmanager
    def running_ahead(self, cases: Sequence[Case]) -> Iterator[None]:
        """Use the core that the rest of a comparison leaves idle. Whatever fails here is done again later."""
        if cases and self._reference.allows_two_at_once:
            self._pending = sorted(cases, key=lambda case: case.cost > _LONG_SECONDS)
            self._reference.set_at_once(True)
            self._ahead = Thread(target=self._run_pending, daemon=True)
            self._ahead.start()
        try:
            yield
        finally:
            self._pending.clear()
            self._wait()

    def allow_long_runs(self) -> None:
        """Say that the comparison's own long runs are over."""
        self._has_room.set()

    def _run_pending(self) -> None:
        seconds = self._reference.edge_seconds
        with suppress(Exception):
            self._session = session = self._candidate.session(level="all", folds=self._folds)
            for case in self._pending:
                if case.cost > _LONG_SECONDS:
                    self._has_room.wait()
                if not self._pending:
                    return
                try:
                    self._results[id(case)] = session.run(case.feed, self._outputs, seconds)
                except RunError as error:
                    if error.exhausted:
                        return

    def _wait(self) -> None:
        if self._ahead is not None:
            self.allow_long_runs()
            self._ahead.join()
            self._ahead = None
            self._reference.set_at_once(False)

    def first_fault(
        self, cases: Sequence[tuple[str, Case]], is_chaotic: bool, lost: Mapping[str, bool]
    ) -> Fault | None:
        """Each case comes with words for it. `lost` is as in `CheckSetup`."""
        self._wait()
        if self.kind in lost:
            crashed = lost[self.kind] and _SOURCE not in lost and all(self._on_source(c) for _, c in cases)
            return Fault(f"with {KIND}, {self._label} crashes onnxruntime") if crashed else None
        with self._reference.risking(IfLost(trying=self.kind)):
            try:
                session = self._session or self._candidate.session(level="all", folds=self._folds)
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
            got = self._results.get(id(case)) or session.run(
                case.feed, self._outputs, self._reference.run_seconds
            )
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
                return self._reference.source.session(level="all", folds=self._folds)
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
