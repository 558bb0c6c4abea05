"""A check of candidates against one source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from onnxfold.errors import UnverifiedError
from onnxfold.settings.options import CheckOptions
from onnxfold.tuples import NamedTuple
from onnxfold.verification import spare
from onnxfold.verification.acceptance import EQUAL, Acceptance
from onnxfold.verification.options import InterfaceEdits, OpenedDim
from onnxfold.verification.verdict import RuntimeVerdict, Verdict
from onnxfold.worker import CHECKER, TimeLimitError, Worker, WorkerLostError

AT_ONCE = "two sessions at once"  # A loss then shows nothing, so another worker takes them in turn.


class CheckSetup(NamedTuple):
    """The first message to a worker."""

    source: Path
    options: CheckOptions
    edits: InterfaceEdits
    acceptance: Acceptance
    foreign: bool
    cautious: bool = False  # Leave out the unusual inputs, since one may have crashed onnxruntime.
    lost: Mapping[str, bool] = {}  # What earlier workers died `trying`, and whether by a crash.
    load_only: bool = False  # Earlier workers could not finish, so see only whether the candidate loads.


class Sample(NamedTuple):
    """Inputs of the source, and what it makes of them without the runtime's optimizer."""

    feed: dict[str, Any]
    outputs: dict[str, Any]


class IfLost(NamedTuple):
    """What it means if the worker dies or is stopped from now on."""

    blames_candidate: bool = False  # For a crash: it is doing only what it has done with the source.
    verdict: Verdict | None = None  # The outputs differ, and no excuse has been found yet.
    trying: str | None = None  # An extra kind of run, which another worker can leave out, or AT_ONCE.
    elsewhere: RuntimeVerdict | None = None  # What another runtime has shown so far.


class Check:
    """A context manager. Entering starts a worker, which runs the source while the caller goes on.

    The source must stay in place until the end. `foreign` says that another tool may have made the
    candidates, so that they may lack unused inputs and may have frozen their initializers.
    """

    def __init__(
        self,
        source: Path,
        options: CheckOptions | None = None,
        edits: InterfaceEdits | None = None,
        *,
        acceptance: Acceptance = EQUAL,
        foreign: bool = False,
    ) -> None:
        options = options or CheckOptions()
        if isinstance(options.data, Mapping):  # Such as an open .npz file, which does not pickle.
            options = replace(options, data=dict(options.data))
        edits = edits or InterfaceEdits()
        self._setup = CheckSetup(Path(source).absolute(), options, edits, acceptance, foreign)
        self._worker: Worker | None = None
        self._note = IfLost()  # The worker's last word on what its loss would mean.
        self._surroundings = spare.surroundings(options.check_memory)
        self._is_reused = False

    def __enter__(self) -> Check:
        self._worker = spare.take(self._surroundings)
        if self._worker is not None:
            self._worker.assign(CHECKER, self._setup)
            self._is_reused = True
            return self
        with suppress(WorkerLostError):  # The first question tries again, and reports it.
            self._worker = _worker_for(self._setup)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Have the worker let go of the models' files."""
        worker, self._worker, self._is_reused = self._worker, None, False
        if worker is None:
            return
        if self._setup.options.provider or self._setup.options.custom_ops:
            worker.close()  # Devices and libraries, once loaded, stay with the process.
        else:
            spare.keep_or_close(worker, self._surroundings)

    def compare(self, candidate: Path) -> Verdict:
        """Compare a model file with the source, whose runs are kept from call to call.

        Raises OptionError for bad data, test shapes or providers, and ModelError for an unreadable
        source or foreign candidate. A bug in the check is an InternalError.
        """
        return self._verdict("compare", Path(candidate).absolute())

    def compare_opened(self, opened: Path, dims: Sequence[OpenedDim]) -> Verdict:
        """Compare the source with itself after these dims were made dynamic."""
        return self._verdict("compare_opened", Path(opened).absolute(), dims)

    def _verdict(self, question: str, path: Path, *details: object) -> Verdict:
        try:
            answer = cast(Verdict, self._ask(question, path, *details))
            if answer.spoils_worker:
                self.close()
            return answer
        except WorkerLostError as lost:
            if (verdict := self._note.verdict) is not None:
                return verdict._replace(reason=f"{verdict.reason}, and before that was explained {lost}")
            if lost.crashed and self._note.blames_candidate:
                return Verdict("mismatch", f"{lost} on the second model, where the first one ran")
            verdict = Verdict("unverified", str(lost), cut_short=not lost.crashed)
        return self._failure_to_load(path) or verdict

    def _failure_to_load(self, path: Path) -> Verdict | None:
        setup = self._setup._replace(load_only=True)
        seconds = setup.options.check_timeout / 5  # A load may be what hung.
        with suppress(WorkerLostError), closing(_worker_for(setup)) as worker:
            verdict = cast(Verdict, worker.ask("compare", path, seconds=seconds))
            return verdict if verdict.status == "mismatch" else None
        return None

    def run_in(
        self, runtime: str, candidate: Path, locate: bool = True, lossy: bool = False
    ) -> RuntimeVerdict:
        """Run a model file in another runtime, and compare it with the source in onnxruntime.

        `locate` looks for the node to blame. A `lossy` model is compared with itself in onnxruntime.
        """
        from onnxfold.io import scratch_folder

        with scratch_folder() as scratch:
            try:
                call = "run_in", runtime, Path(candidate).absolute(), scratch, locate, lossy
                return cast(RuntimeVerdict, self._ask(*call))
            except WorkerLostError as lost:
                return self._note.elsewhere or RuntimeVerdict(runtime, "not-run", str(lost), cut_short=True)

    def source_ranges(self) -> Mapping[str, float]:
        """Return the largest finite magnitude of each float tensor that the source computes.

        Empty if the source cannot be run. Constants and the insides of loops are left out.
        """
        try:
            return cast("dict[str, float]", self._ask("ranges"))
        except WorkerLostError:
            return {}

    def source_feed(self) -> dict[str, Any]:
        """Return the inputs of the source's first run. Raises UnverifiedError if none runs."""
        try:
            return cast("dict[str, Any]", self._ask("first_feed"))
        except WorkerLostError as lost:
            raise UnverifiedError(str(lost)) from None

    def given_feeds(self) -> list[dict[str, Any]]:
        """Return the user's feeds, with the values that a cut makes inputs of. Raises as above."""
        try:
            return cast("list[dict[str, Any]]", self._ask("given_feeds"))
        except WorkerLostError as lost:
            raise UnverifiedError(str(lost)) from None

    def source_samples(self) -> list[Sample]:
        """Return runs to time: a few of the user's that differ in size, else the first. Raises as above."""
        try:
            return cast("list[Sample]", self._ask("samples"))
        except WorkerLostError as lost:
            raise UnverifiedError(str(lost)) from None

    def _ask(self, *call: Any) -> object:
        self._note = IfLost()
        self._worker = self._worker or _worker_for(self._setup)
        try:
            return self._worker.ask(*call, seconds=self._setup.options.check_timeout, on_note=self._hear)
        except (WorkerLostError, KeyboardInterrupt) as error:
            was_reused = self._is_reused
            self.close()  # A late answer must not pass for the answer to the next question.
            if not isinstance(error, WorkerLostError) or isinstance(error, TimeLimitError):
                raise
            setup, note = self._setup, self._note
            is_blamed = error.crashed and note.blames_candidate
            if was_reused:
                pass  # An earlier model may be the cause, so only a new worker's loss counts.
            elif error.crashed and note == IfLost() and not setup.cautious:
                self._setup = setup._replace(cautious=True)
            elif note.trying and note.trying not in setup.lost and not is_blamed:
                self._setup = setup._replace(lost={**setup.lost, note.trying: error.crashed})
            else:
                raise
        return self._ask(*call)

    def _hear(self, note: IfLost) -> None:
        self._note = note


def _worker_for(setup: CheckSetup) -> Worker:
    return Worker(CHECKER, setup, "the check", setup.options.check_memory)
