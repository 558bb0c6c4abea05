"""The last judge. It has the accepted exact result quantized, and accepts what then proves good."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.passes.precision.quantize.writing import FORMS
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.quantization.messages import DEFAULT_BUDGET, Failure, Job, Proof, Proposal
from onnxfold.pipeline.search import Candidate, Judge
from onnxfold.pipeline.selection import lossy_step
from onnxfold.pipeline.speed import Baseline
from onnxfold.report import text
from onnxfold.report.schema import ModelReport, Quantization
from onnxfold.rewrite import Plan
from onnxfold.settings.options import Options
from onnxfold.verification.acceptance import check_budget
from onnxfold.verification.speed import Speed, UntimedError
from onnxfold.worker import Worker, WorkerLostError

_EXACT = "--quantize wrote the exact model"
_SAME_SPEED = 0.95  # Two sessions of one model differ by a few percent.
_CLEAR = 0.02  # A race that ends this far above the pass mark is not repeated.


class Quantizer:
    """A context manager, which holds the worker and its copy of the exact result."""

    def __init__(
        self,
        baseline: Baseline,
        objectors: Sequence[Callable[[Candidate], str | None]],
        options: Options,
        report: ModelReport,
        progress: Callable[[str], None],
    ) -> None:
        self._baseline, self._objectors = baseline, objectors
        self._options, self._report, self._progress = options, report, progress
        self._step = lossy_step(options)
        for name in self._step.options.forms:
            if name not in FORMS:
                hint = did_you_mean(name, FORMS) or f" There are: {', '.join(FORMS)}."
                raise OptionError(f"The pass 'quantize' has no form {name!r}.{hint}")
        self._resources = ExitStack()
        self._search: tuple[Worker, Job] | None = None
        self._exact: ModelReport | None = None  # The report as the other judges left it.
        self._notes: list[str] = []
        self._warning: str | None = None  # Why the search gave up.

    def __enter__(self) -> Quantizer:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def before(self, judge: Judge) -> Judge:
        """Return a judge of exact candidates that keeps quiet once one of them is accepted."""
        return lambda candidate: judge(candidate) if self._exact is None else None

    def __call__(self, candidate: Candidate) -> Plan | None:
        report = self._report
        exact = self._exact = self._exact or report.copy()
        report["status"], report["message"] = exact["status"], exact["message"]
        if self._warning is None:
            try:
                plan = self._judge(candidate)
            except WorkerLostError as lost:
                if report["check"] and not lost.crashed:  # So that a batch tries this model again.
                    report["check"]["cut_short"] = True
                plan = self._give_up(candidate, str(lost))
            if plan is not None:
                return plan
        self._resources.close()  # Windows cannot move a file that the worker has mapped.
        report["notes"] = exact["notes"] + self._notes
        report["warnings"] = [*exact["warnings"], *filter(None, [self._warning])]
        if not candidate.plan.then:
            report["runtime"], report["violations"] = exact["runtime"], exact["violations"]
        elif accuracy := report["accuracy"]:
            samples = text.counted(
                accuracy["samples"], "generated sample" if accuracy["generated"] else "sample"
            )
            held = f"the budget holds on {samples} that the search did not use"
            report["message"] = f"before quantizing, {exact['message'].rstrip('.')}; {held}"
        return None

    def _judge(self, candidate: Candidate) -> Plan | None:
        worker, job = self._search = self._search or self._start(candidate)
        failure = None
        if candidate.plan.then and (failure := self._objection(worker, job, candidate)) is None:
            return None
        proposal: Proposal = worker.ask("propose", failure, on_note=self._progress)
        self._notes = proposal.notes
        if proposal.recipe is None:
            return self._give_up(candidate, proposal.reason)
        step = self._step._replace(options=replace(self._step.options, recipe=proposal.recipe))
        return candidate.plan._replace(then=[step])

    def _start(self, exact: Candidate) -> tuple[Worker, Job]:
        options, budget = self._options, self._options.max_error or DEFAULT_BUDGET
        check_budget(budget, [info.name for info in exact.model.graph.output_infos])
        self._progress("quantizing")
        path = self._resources.enter_context(temporary_file(exact.model))
        job = Job(path, exact.plan._replace(passes=[]), self._step.options, self._baseline.inputs, budget)
        worker = Worker(f"{__package__}.search:Search", job, "the search", options.check_memory)
        return self._resources.enter_context(closing(worker)), job

    def _objection(self, worker: Worker, job: Job, lossy: Candidate) -> Failure | None:
        """Put the finished file to the proof, and record it if it passes."""
        path = lossy.staged().path
        proof: Proof | Failure = worker.ask("prove", path, on_note=self._progress)
        if isinstance(proof, Failure):
            return proof
        if reason := next(filter(None, (objector(lossy) for objector in self._objectors)), None):
            return Failure(reason)
        speedup, needs = None, 1.0 if proof.computes else _SAME_SPEED
        if job.is_timed:
            try:
                speedup = self._speedup(job.exact, path, needs)
            except UntimedError as error:
                return Failure(f"the quantized model could not be timed ({error})")
            if speedup < needs:
                return Failure(f"the quantized model ran at {speedup:.2f} times its speed")
        self._report["accuracy"] = proof.accuracy.to_json()
        self._report["quantization"] = Quantization(speedup=speedup, layers=proof.layers)
        return None

    def _speedup(self, exact: Path, lossy: Path, needs: float) -> float:
        def is_open(speed: Speed) -> bool:
            return not all(race.speedup > needs + _CLEAR for race in speed.races)

        self._progress("quantizing: timing the result")
        with closing(self._baseline.meter) as meter:
            speed = meter.compare(exact, lossy, self._options.check_timeout, is_open)
            if needs - speed.noise - _CLEAR < speed.speedup < needs:  # Noise must not cost the whole gain.
                speed = Speed([*speed.races, *meter.compare(exact, lossy, self._options.check_timeout).races])
        return speed.speedup

    def _give_up(self, candidate: Candidate, reason: str) -> Plan | None:
        self._warning = f"{_EXACT}: {reason}."
        return candidate.plan._replace(then=()) if candidate.plan.then else None
