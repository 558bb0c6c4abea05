"""Run a candidate on the edge cases, and tell its faults from the source's own ill conditioning."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxfold.runtimes import RunError, Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.check import IfLost
from onnxfold.verification.compare.parts import ModelPair
from onnxfold.verification.diagnose.diagnosis import Diagnosis, diagnose, diagnose_extremes
from onnxfold.verification.diagnose.pairing import Pairing, Trace
from onnxfold.verification.inputs.edge_cases import EMPTY, LONG, SPLIT, EdgeCase, layer_extremes
from onnxfold.verification.probes.flow import HEAD_DEPTH
from onnxfold.verification.probes.model import ProbeSession
from onnxfold.verification.probes.ranges import follows_hidden_nan, follows_overflow
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import Tolerances, is_float

_REGIONS = "rewritten regions"


class Fault(NamedTuple):
    reason: str
    tensor: str | None = None


class EdgeComparison:
    """Only a difference that is shown to be the candidate's is a fault. One left open is not covered."""

    def __init__(self, reference: Reference, pair: ModelPair, tolerances: Tolerances, label: str) -> None:
        self._reference, self._pair, self._tolerances, self._label = reference, pair, tolerances, label
        self._is_chaotic = False
        self._parts: dict[str, ModelPair | None] = {}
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
                fault = self._on_first_layers(edge) if edge.case is None else self._on_whole(edge, session)
            except RunError as error:
                is_misfit = error.operator == "Attention" and self._agrees_on_fitting_caches(edge, session)
                fault = None if is_misfit else self._failure(edge, error)
            if fault and not self._is_refused(edge):
                return fault._replace(reason=f"on {edge.kind}, {fault.reason}")
        return self._on_rewritten_regions() if any(edge.case is None for edge in edges) else None

    def _is_refused(self, edge: EdgeCase) -> bool:
        """Only a part has run at these sizes. The rest may forbid them, and a rewrite may rely on that."""
        if edge.case is not None or edge.style is not None:
            return False
        try:
            with self._reference.risking(IfLost(trying=edge.kind)):
                self._pair.source.session().run(edge.feed, self._pair.outputs, self._reference.run_seconds)
        except RunError as error:
            return not error.exhausted
        return False

    def _agrees_on_fitting_caches(self, edge: EdgeCase, session: ProbeSession) -> bool:
        """onnxruntime's Concat skips an empty cache of another batch. ONNX forbids one, as Attention does.

        Its batch decides nothing in the source, so the same outputs are due with the batch that fits.
        """
        if edge.kind != SPLIT or edge.case is None:
            return False
        for feed in _with_other_empty_caches(edge.feed):
            with suppress(RunError):
                if self._on_whole(edge._replace(feed=feed, case=replace(edge.case, feed=feed)), session):
                    return False
                self.not_covered[f"an empty cache of another batch, which {self._label} refuses"] = None
                return True
        return False

    def _failure(self, edge: EdgeCase, error: RunError) -> Fault | None:
        # onnxruntime refuses an empty batch, loudly, in Attention, and on CUDA in RotaryEmbedding.
        if error.exhausted or (edge.kind == EMPTY and error.operator in ("Attention", "RotaryEmbedding")):
            self.not_covered[f"{edge.kind}, on which {self._label} stops at {error}"] = None
            return None
        return Fault(f"{self._label} does not run where the other does: {error}")

    def _on_whole(self, edge: EdgeCase, session: ProbeSession) -> Fault | None:
        assert edge.case is not None
        reference, want = self._reference, edge.case.outputs
        with reference.risking(IfLost(blames_candidate=True, trying=edge.kind)):
            got = session.run(edge.feed, self._pair.outputs, reference.run_seconds)
        self.ran.append(edge)
        if differing := self._differing(edge, want, got):
            is_light = reference.search is not None and reference.search.is_light
            if self._is_chaotic and not is_light and not _lost_numbers(want, got):
                return self._on_first_layers(edge)
            self._is_chaotic = True
        return self._judged(edge, self._pair, edge.kind, differing, _lost_numbers(want, got))

    def _on_first_layers(self, edge: EdgeCase) -> Fault | None:
        """A length that is too costly for the whole still counts in every layer that it reaches."""
        is_length = edge.kind == LONG and edge.case is None
        part = "layers before the predicted sizes" if is_length else "first layers"
        if part not in self._parts:
            self._parts[part] = self._loaded_part(is_length)
        if (pair := self._parts[part]) is None:
            self.not_covered[f"{edge.kind}, since the models share no early tensor"] = None
            return None
        if not pair.outputs:
            self.covered[f"{edge.kind} ({part} unchanged)"] = None
            return None
        return self._on_part(edge, pair, f"{edge.kind} ({part})")

    def _loaded_part(self, is_length: bool) -> ModelPair | None:
        whole, tolerances = self._pair, self._tolerances
        with suppress(RunError):
            pair = (
                whole.before_prediction(tolerances)
                if is_length
                else whole.first_layers(HEAD_DEPTH, tolerances)
            )
            return pair if pair and (not pair.outputs or pair.sessions) else None
        return None

    def _on_rewritten_regions(self) -> Fault | None:
        """Of all edge values, only zeros and large ones can come out of a learned layer."""
        if _REGIONS in self._reference.setup.lost:
            return None
        try:
            with self._reference.risking(IfLost(trying=_REGIONS)):
                if (pair := self._pair.rewritten_regions(self._tolerances)) is None:
                    return None
            for kind, feed in layer_extremes(pair.source, pair.feed, self._pair.feed).items():
                words = f"{kind} ({_REGIONS})"
                if fault := self._on_part(EdgeCase(_REGIONS, feed, None, "wide"), pair, words):
                    return fault._replace(reason=f"on {kind} from a layer, {fault.reason}")
        except RunError as error:
            self.not_covered[f"{_REGIONS}, which do not run alone: {error}"] = None
        return None

    def _on_part(self, edge: EdgeCase, pair: ModelPair, words: str) -> Fault | None:
        source, candidate = pair.sessions
        try:
            with self._reference.risking(IfLost(trying=edge.kind)):
                want = source.run(edge.feed, pair.outputs, self._reference.edge_seconds)
        except RunError:
            return None
        with self._reference.risking(IfLost(blames_candidate=True, trying=edge.kind)):
            got = candidate.run(edge.feed, pair.outputs, self._reference.run_seconds)
        return self._judged(edge, pair, words, self._differing(edge, want, got), _lost_numbers(want, got))

    def _differing(self, edge: EdgeCase, want: Values, got: Values) -> str | None:
        tolerances, flow = self._tolerances_for(edge), self._pair.source.flow
        return next((name for name in got if not tolerances.agree(flow, name, want[name], got[name])), None)

    def _tolerances_for(self, edge: EdgeCase) -> Tolerances:
        return replace(self._tolerances, extreme=edge.style is not None or edge.kind == EMPTY)

    def _judged(
        self, edge: EdgeCase, pair: ModelPair, words: str, differing: str | None, lost: str | None
    ) -> Fault | None:
        found = Diagnosis("verified")
        try:
            with self._reference.risking(IfLost(trying=edge.kind)):
                if lost:
                    found = Diagnosis("mismatch", lost, "NaN or Inf in place of numbers")
                elif differing:
                    found = self._diagnosed(edge, pair)
                name = found.tensor
                if edge.style and name and follows_overflow(pair.source, name, edge.feed, pair.feed):
                    return None  # The source does not take these values.
                if name and follows_hidden_nan(pair.source, name, edge.feed):
                    return None
        except RunError as error:
            if edge.style is None and not error.exhausted:
                found = Diagnosis("mismatch", differing, "other values")
            elif found.status == "verified":
                found = Diagnosis("unverified", differing, "inner tensors could not be read")
        if found.status == "mismatch":
            return Fault(f"the tensor {found.tensor!r} has {found.detail}", found.tensor)
        if found.status == "unverified":
            self.not_covered[f"{words}: the models differ at {found.tensor!r}, but {found.detail}"] = None
        else:
            self.covered[words] = None
        return None

    def _diagnosed(self, edge: EdgeCase, pair: ModelPair) -> Diagnosis:
        trace = Trace(pair.source, edge.feed, pair.outputs, edge.case is not None and edge.case.is_small)
        tolerances = self._tolerances_for(edge)
        if edge.style is None:
            return diagnose(Pairing(trace, pair.candidate, pair.outputs, tolerances))
        pairing = Pairing(trace, pair.candidate, pair.outputs, tolerances.automatic)
        return diagnose_extremes(pairing, edge.is_exact)


def _with_other_empty_caches(feed: Values) -> Iterator[Values]:
    """Yield the feed with its empty key-value caches at each batch size that another input has."""
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray) and value.ndim}
    caches = {name: value for name, value in arrays.items() if value.ndim == 4 and value.shape[2] == 0}
    for batch in dict.fromkeys(len(value) for value in arrays.values() if value.size):
        if any(len(cache) != batch for cache in caches.values()):
            yield feed | {name: cache.reshape(batch, *cache.shape[1:]) for name, cache in caches.items()}


def _lost_numbers(want: Values, got: Values) -> str | None:
    """No conditioning excuses a NaN or an infinity where the source has a number."""
    for name, value in got.items():
        is_alike = is_float(value) and is_float(want[name]) and value.shape == want[name].shape
        if is_alike and not (finite := np.isfinite(value)).all():
            ordinary = np.abs(want[name]) < np.finfo(want[name].dtype).max
            if (ordinary & ~finite).any():
                return name
    return None
