"""The last judge. It has the accepted exact result quantized, and accepts what then proves good."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.passes.precision.quantize.writing import FORMS
from onnxfold.pipeline.calibration import fitted
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.quantization.messages import Job, Proof, Proposal
from onnxfold.pipeline.search import Candidate, Judge, Replay
from onnxfold.pipeline.selection import lossy_step
from onnxfold.report import text
from onnxfold.report.schema import ModelReport
from onnxfold.rewrite import Plan
from onnxfold.settings.options import CheckOptions, Options
from onnxfold.settings.parsing import EVERY_OUTPUT
from onnxfold.verification.acceptance import check_budget
from onnxfold.worker import Worker, WorkerLostError

DEFAULT_BUDGET = {EVERY_OUTPUT: 0.02}
EXACT = "--quantize wrote the exact model"


class Quantizer:
    """A context manager, which holds the worker and its copy of the exact result."""

    def __init__(
        self, replay: Replay, options: Options, report: ModelReport, progress: Callable[[str], None]
    ) -> None:
        self._replay, self._options, self._report, self._progress = replay, options, report, progress
        self._step = lossy_step(options)
        for name in self._step.options.forms:
            if name not in FORMS:
                hint = did_you_mean(name, FORMS) or f" There are: {', '.join(FORMS)}."
                raise OptionError(f"The pass 'quantize' has no form {name!r}.{hint}")
        self._resources = ExitStack()
        self._worker: Worker | None = None
        self._exact: ModelReport | None = None  # The report as the other judges left it.
        self._notes: list[str] = []
        self._warnings: list[str] = []
        self._is_over = False

    def __enter__(self) -> Quantizer:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def before(self, judge: Judge) -> Judge:
        """Return a judge of exact candidates that keeps quiet once one of them is accepted."""
        return lambda candidate: judge(candidate) if self._exact is None else None

    def __call__(self, candidate: Candidate) -> Plan | None:
        self._exact = self._exact or self._report.copy()
        try:
            if not self._is_over and (plan := self._judge(candidate)) is not None:
                return plan
        except WorkerLostError as lost:
            self._warnings.append(f"{EXACT}: {lost}.")
            if (plan := self._give_up(candidate)) is not None:
                return plan
        self._resources.close()  # Windows cannot move a file that the worker has mapped.
        self._record()
        return None

    def _judge(self, candidate: Candidate) -> Plan | None:
        worker = self._worker = self._worker or self._start(candidate)
        if candidate.plan.then:
            proof: Proof | None = worker.ask("prove", candidate.staged().path, on_note=self._progress)
            if proof is not None:
                self._report["accuracy"] = proof.accuracy.to_json()
                self._report["quantization"] = proof.quantization
                self._exact = self._exact and self._exact | {"message": self._message(proof)}
                return None
        proposal: Proposal = worker.ask("propose", on_note=self._progress)
        self._notes = proposal.notes
        if proposal.recipe is None:
            self._warnings.append(f"{EXACT}: {proposal.reason}.")
            return self._give_up(candidate)
        step = self._step._replace(options=replace(self._step.options, recipe=proposal.recipe))
        return candidate.plan._replace(then=[step])

    def _start(self, exact: Candidate) -> Worker:
        options, budget = self._options, self._options.max_error or DEFAULT_BUDGET
        check_budget(budget, [info.name for info in exact.model.graph.output_infos])
        self._progress("quantizing")
        path = self._resources.enter_context(temporary_file(exact.model))
        check = fitted(options.part(CheckOptions), options.pin, self._replay.source(), exact.model)
        plan = exact.plan._replace(passes=[], bans=frozenset(), ranges={})
        job = Job(path, plan, self._step.options, check, budget)
        worker = Worker(f"{__package__}.search:Search", job, "the search", options.check_memory)
        return self._resources.enter_context(closing(worker))

    def _give_up(self, candidate: Candidate) -> Plan | None:
        self._is_over = True
        return candidate.plan._replace(then=()) if candidate.plan.then else None

    def _message(self, proof: Proof) -> str:
        assert self._exact is not None
        samples = text.counted(
            proof.accuracy.samples, "generated sample" if proof.accuracy.generated else "sample"
        )
        exact = self._exact["message"].rstrip(".")
        return f"before quantizing, {exact}; the budget holds on {samples} that the search did not use"

    def _record(self) -> None:
        report, exact = self._report, self._exact
        assert exact is not None
        report["status"], report["message"] = exact["status"], exact["message"]
        if report["quantization"] and (speedup := report["quantization"]["speedup"]):
            self._notes.append(
                f"On one thread here, it runs {speedup:.2f} times as fast as the exact result."
            )
        report["notes"], report["warnings"] = exact["notes"] + self._notes, exact["warnings"] + self._warnings
