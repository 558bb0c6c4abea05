"""Run a candidate in another runtime, and tell that runtime's own rounding from a wrong result."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from onnxfold.runtimes import NotInstalledError, RunError, Values
from onnxfold.runtimes.isolated import Isolated, Refusal
from onnxfold.verification.check import IfLost
from onnxfold.verification.elsewhere import blame
from onnxfold.verification.elsewhere.distance import PLAIN_ROUNDING, WRONG, conformed
from onnxfold.verification.elsewhere.feeds import cases_for
from onnxfold.verification.elsewhere.pieces import Outcome, Pieces
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import Tolerances, is_void
from onnxfold.verification.verdict import RuntimeVerdict

_INNER_TENSORS = 12
_DEEPEST_LOOK = 8  # Nodes back from an output that shows little.
_MOST_CONFIRMATIONS = 3


def run_in(
    name: str, reference: Reference, path: Path, scratch: Path, locate: bool, lossy: bool
) -> RuntimeVerdict:
    options = reference.setup.options
    if reference.stubs.operators or reference.outputs != reference.interface_outputs:
        return RuntimeVerdict(
            name, "not-run", "onnxruntime does not give the source's outputs to compare with"
        )
    try:
        runtime = Isolated(name, scratch, options.check_timeout / 2, options.check_memory)
    except NotInstalledError as error:
        return RuntimeVerdict(name, "not-run", str(error))
    with closing(runtime):
        return _Trial(runtime, reference, path, scratch).verdict(locate, lossy)


class _Trial:
    def __init__(self, runtime: Isolated, reference: Reference, path: Path, scratch: Path) -> None:
        self._reference, self._cases = reference, cases_for(reference)
        self._tolerances = Tolerances(reference.setup.options)
        self._pieces = Pieces(runtime, reference, path, [case.feed for case in self._cases], scratch)
        self._blank = RuntimeVerdict(runtime.name, "right", "", runtime.version, shapes=self._open_shapes())

    def verdict(self, locate: bool, lossy: bool) -> RuntimeVerdict:
        pieces, reference = self._pieces, self._reference
        got = pieces.whole()
        if isinstance(got, Refusal):
            verdict = self._blank._replace(status="refused", reason=got.reason, cut_short=got.exhausted)
            if not locate or got.exhausted:
                return verdict
            with reference.risking(IfLost(elsewhere=verdict)):
                return verdict._replace(suspects=tuple(blame.blame_refusal(pieces, got)))
        if reference.source.random_nodes:
            return self._blank._replace(
                status="not-run", reason="it runs, but its random draws cannot be compared"
            )
        want = pieces.expected(reference.outputs) if lossy else [case.outputs for case in self._cases]
        if all(is_void(value) for values in want for value in values.values()):
            return self._blank._replace(
                status="not-run", reason="it runs, but its outputs were empty or all NaN"
            )
        verdict, tensor = self._compared(want, got)
        if tensor and lossy and (error := self._added_error(want, got)) <= WRONG:
            reason = f"it adds {error:.2g} to the error that the model has in onnxruntime"
            return self._blank._replace(reason=reason, error=error)
        if tensor is None or not locate:
            return verdict
        with reference.risking(IfLost(elsewhere=verdict)):
            return verdict._replace(suspects=tuple(blame.blame_difference(pieces, tensor)))

    def _compared(self, want: Sequence[Values], got: Sequence[Values]) -> tuple[RuntimeVerdict, str | None]:
        """Also return the tensor that is wrong, if one is."""
        whole = self._pieces.judged(want, got)
        worst = max(whole.gaps, key=whole.gaps.__getitem__)
        error = whole.gaps[worst].peak
        wrong = self._blank._replace(status="wrong", error=error)
        if name := worst if whole.wrong else self._beyond_user_tolerance(want, got):
            return wrong._replace(reason=f"the output {name!r} has {whole.gaps[name]}"), name
        blind = [name for name in whole.gaps if self._is_blind(name, want)]
        inner = self._before(blind) + (self._spread() if error > PLAIN_ROUNDING else [])
        inside = self._pieces.up_to(*dict.fromkeys(inner)) if inner else Outcome()
        # Asking for inner tensors changes what a runtime fuses and reuses, so one counts only if wrong alone.
        doubtful = inside.wrong if inside and not inside.refusal else inner
        for name in doubtful[:_MOST_CONFIRMATIONS]:
            if (alone := self._pieces.up_to(name)) and alone.wrong:
                reason = f"the outputs show too little, and the inner tensor {name!r} has {alone.gaps[name]}"
                return wrong._replace(reason=reason), name
        reason = f"largest error {error:.2g}" + (", which is its own rounding" * (error > PLAIN_ROUNDING))
        return self._blank._replace(reason=reason, error=error), None

    def _added_error(self, own: Sequence[Values], got: Sequence[Values]) -> float:
        """Two runtimes may round a lossy model apart, and yet both stay as close to the source."""
        source = [case.outputs for case in self._cases]
        before, after = (self._pieces.judged(source, results).gaps for results in (own, got))
        added = [after[name].peak - before[name].peak for name in before]
        return max(0.0, *added) if np.isfinite(added).all() else np.inf

    def _beyond_user_tolerance(self, want: Sequence[Values], got: Sequence[Values]) -> str | None:
        flow = self._reference.source.flow
        for ours, theirs in zip(want, got, strict=True) if self._tolerances.is_strict else ():
            for name, value in ours.items():
                if not self._tolerances.agree(flow, name, value, conformed(value, theirs[name])):
                    return name
        return None

    def _is_blind(self, name: str, runs: Sequence[Values]) -> bool:
        tolerance = self._tolerances.of(self._pieces.model.flow, name)
        return all(tolerance.is_blind(values.get(name)) for values in runs)

    def _before(self, blind: Sequence[str]) -> list[str]:
        """Return the last tensors that can show damage before these outputs, such as logits."""
        flow, found = self._pieces.model.flow, list[str]()
        for _ in range(_DEEPEST_LOOK):
            parents = [
                parent for name in blind for parent in flow.parents.get(name, ()) if parent in flow.parents
            ]
            parents = list(dict.fromkeys(parents))[:_INNER_TENSORS]
            try:
                runs = self._pieces.expected(parents) if parents else []
            except RunError:
                break
            blind = [name for name in parents if self._is_blind(name, runs)]
            found += [name for name in parents if name not in blind]
        return found[:_INNER_TENSORS]

    def _spread(self) -> list[str]:
        """Return float tensors from all depths. A fault is large where it arises, and rounding is not."""
        flow = self._pieces.model.flow
        # After a step, such as quantization or a tie, rounding may be large too.
        unfit = flow.containers | flow.steps.keys() | flow.below(flow.steps) | set(self._reference.outputs)
        names = [name for name in flow.parents if flow.rounding[name] and name not in unfit]
        return names[:: len(names) // _INNER_TENSORS + 1]

    def _open_shapes(self) -> tuple[str, ...]:
        feed = self._cases[0].feed
        return tuple(
            f"{info.name}:{','.join(map(str, feed[info.name].shape))}"
            for info in self._pieces.model.proto.graph.input
            if isinstance(feed.get(info.name), np.ndarray)
            and any(dim.dim_value <= 0 for dim in info.type.tensor_type.shape.dim)
        )
