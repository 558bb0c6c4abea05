"""Run a candidate on the edge cases, and tell its faults from the source's own ill conditioning."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxfold.runtimes import RunError, Values
from onnxfold.verification.compare.heads import Heads
from onnxfold.verification.diagnose.diagnosis import Diagnosis, diagnose, diagnose_extremes
from onnxfold.verification.diagnose.pairing import Pairing, Trace
from onnxfold.verification.inputs.edge_cases import EMPTY, LONG, EdgeCase
from onnxfold.verification.messages import IfLost
from onnxfold.verification.probes.flow import HEAD_DEPTH
from onnxfold.verification.probes.model import ModelUnderTest, ProbeSession
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import Tolerances, is_float


class Fault(NamedTuple):
    reason: str
    tensor: str | None = None


class EdgeComparison:
    """Only a difference that is shown to be the candidate's is a fault. One left open is not covered."""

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
        self._is_chaotic = False
        self.ran: list[EdgeCase] = []  # The candidate ran on these as a whole.
        self.covered: dict[str, None] = {}
        self.not_covered: dict[str, None] = {}

    def first_fault(self, session: ProbeSession, is_chaotic: bool) -> Fault | None:
        """`is_chaotic`: the model is known to magnify rounding, so each run would need a diagnosis."""
        self._is_chaotic = is_chaotic
        edges = self._reference.edge_cases
        if not self._tolerances.acceptance.extremes:
            edges = [edge for edge in edges if edge.style is None and edge.kind != LONG]
        if edges:
            session.rewind()
        for edge in edges:
            try:
                fault = self._on_heads(edge) if edge.case is None else self._on_whole(edge, session)
            except RunError as error:
                fault = self._failure(edge, error)
            if fault:
                return fault._replace(reason=f"on {edge.kind}, {fault.reason}")
        return None

    def _failure(self, edge: EdgeCase, error: RunError) -> Fault | None:
        # onnxruntime refuses an empty batch, loudly, in any model with Attention.
        if error.exhausted or (edge.kind == EMPTY and error.operator == "Attention"):
            self.not_covered[f"{edge.kind}, on which {self._label} stops at {error}"] = None
            return None
        return Fault(f"{self._label} does not run where the other does: {error}")

    def _on_whole(self, edge: EdgeCase, session: ProbeSession) -> Fault | None:
        assert edge.case is not None
        reference = self._reference
        with reference.risking(IfLost(blames_candidate=True, trying=edge.kind)):
            got = session.run(edge.feed, self._outputs, reference.run_seconds)
        self.ran.append(edge)
        want = edge.case.outputs
        if fault := _lost_numbers(want, got):
            return fault
        if not (differing := self._differing(edge, want, got)):
            self.covered[edge.kind] = None
            return None
        is_light = reference.search is not None and reference.search.is_light
        if self._is_chaotic and not is_light:
            return self._on_heads(edge)
        self._is_chaotic = True
        return self._diagnosed(edge, reference.source, self._candidate, self._outputs, differing[0])

    def _on_heads(self, edge: EdgeCase) -> Fault | None:
        heads = self._heads
        if heads is None:
            self.not_covered[f"{edge.kind}, since the models share no early tensor"] = None
            return None
        source, candidate = heads.sessions
        try:
            with self._reference.risking(IfLost(trying=edge.kind)):
                want = source.run(edge.feed, heads.outputs, self._reference.edge_seconds)
        except RunError:
            return None
        with self._reference.risking(IfLost(blames_candidate=True, trying=edge.kind)):
            got = candidate.run(edge.feed, heads.outputs, self._reference.run_seconds)
        if differing := self._differing(edge, want, got):
            fault = _lost_numbers(want, got)
            if fault := fault or self._diagnosed(
                edge, heads.source, heads.candidate, heads.outputs, differing[0]
            ):
                return fault
        self.covered.pop(edge.kind, None)
        self.covered[f"{edge.kind} (first layers)"] = None
        return None

    @cached_property
    def _heads(self) -> Heads | None:
        reference = self._reference
        with suppress(RunError):
            heads = Heads(
                reference.source, self._candidate, HEAD_DEPTH, reference.cases[0].feed, self._tolerances
            )
            if heads.outputs and heads.sessions:
                return heads
        return None

    def _differing(self, edge: EdgeCase, want: Values, got: Values) -> list[str]:
        tolerances, flow = self._tolerances_for(edge), self._reference.source.flow
        return [name for name in got if not tolerances.agree(flow, name, want[name], got[name])]

    def _tolerances_for(self, edge: EdgeCase) -> Tolerances:
        return replace(self._tolerances, extreme=edge.style is not None or edge.kind == EMPTY)

    def _diagnosed(
        self,
        edge: EdgeCase,
        source: ModelUnderTest,
        candidate: ModelUnderTest,
        outputs: Sequence[str],
        differing: str,
    ) -> Fault | None:
        try:
            with self._reference.risking(IfLost(trying=edge.kind)):
                trace = Trace(source, edge.feed, outputs, edge.case is not None and edge.case.is_quick)
                pairing = Pairing(trace, candidate, outputs, self._tolerances_for(edge))
                diagnosis = (
                    diagnose(pairing) if edge.style is None else diagnose_extremes(pairing, edge.is_exact)
                )
        except RunError as error:
            if edge.style is None and not error.exhausted:
                return Fault(f"the tensor {differing!r} differs", differing)
            diagnosis = Diagnosis("unverified", differing, "inner tensors could not be read")
        if diagnosis.status == "mismatch":
            return Fault(f"the tensor {diagnosis.tensor!r} has {diagnosis.detail}", diagnosis.tensor)
        if diagnosis.status == "unverified":
            self.not_covered[
                f"{edge.kind}: the models differ at {diagnosis.tensor!r}, but {diagnosis.detail}"
            ] = None
        else:
            self.covered[edge.kind] = None
        return None


def _lost_numbers(want: Values, got: Values) -> Fault | None:
    """No conditioning excuses a NaN or an infinity where the source has a number."""
    for name, value in got.items():
        is_alike = is_float(value) and is_float(want[name]) and value.shape == want[name].shape
        if is_alike and not (finite := np.isfinite(value)).all():
            ordinary = np.abs(want[name]) < np.finfo(want[name].dtype).max
            if (ordinary & ~finite).any():
                return Fault(f"the tensor {name!r} has NaN or Inf in place of numbers", name)
    return None
