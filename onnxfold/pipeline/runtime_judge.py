"""The judge that runs a result in the runtime that it is meant for."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from onnxfold.errors import UnverifiedError
from onnxfold.ir import Model, Node
from onnxfold.pipeline.gates import enforce_target, target_objection, target_unmet
from onnxfold.pipeline.respelling import Respeller, Respelling
from onnxfold.pipeline.search import Candidate, Replay
from onnxfold.report.schema import ModelReport, Remark
from onnxfold.rewrite import Plan
from onnxfold.runtimes.catalog import REFERENCE
from onnxfold.settings.options import Options
from onnxfold.verification import Check, RuntimeVerdict, Verdict

MAX_RESPELLINGS = 16  # Each costs a check, and a few runs to find the node.


class RuntimeJudge:
    """It follows the judge of equal outputs, so what it gets is right in onnxruntime."""

    def __init__(
        self,
        runtime: str,
        check: Check | None,
        replay: Replay,
        options: Options,
        report: ModelReport,
        progress: Callable[[str], None],
    ) -> None:
        self._runtime, self._check, self._replay = runtime, check, replay
        self._options, self._report, self._progress = options, report, progress
        self._respelt: list[str] = []
        self._has_run = False  # Whether the last exact candidate did.

    def __call__(self, candidate: Candidate) -> Plan | None:
        verdict = self._recorded(candidate)
        self._has_run = verdict.status != "not-run"
        if not self._has_run:
            self._do_without(candidate, verdict)
        if not verdict.failed:
            return None
        suspects = suspects_in(candidate.model, verdict)
        if found := self._respelling(candidate, verdict, suspects):
            self._respelt.append(f"{found.words}. Before, it was {_located(verdict, suspects)}")
            return found.plan
        self._fail(verdict, suspects, _advice(verdict))
        return None

    def objection(self, lossy: Candidate) -> str | None:
        """Run what the quantizer has made of the exact candidate, which can try other forms."""
        verdict = self._recorded(lossy)
        if verdict.status != "not-run":
            return f"the quantized model is {verdict}" if verdict.failed else None
        if self._has_run:
            return f"the quantized model was {verdict}"
        return target_objection(lossy, self._options, self._report, in_full=True)

    def preview(self, path: Path, plan: Plan) -> str | None:
        """Say why a file that may become a candidate would do worse than the last one."""
        verdict = self._run(path, plan)
        return str(verdict) if verdict.failed or (self._has_run and verdict.status == "not-run") else None

    def _recorded(self, candidate: Candidate) -> RuntimeVerdict:
        self._progress(f"running in {self._runtime}")
        verdict = self._run(candidate.staged().path, candidate.plan, locate=True)
        self._report["runtime"] = verdict.to_json() | {"respelt": self._respelt}
        return verdict

    def _run(self, path: Path, plan: Plan, locate: bool = False) -> RuntimeVerdict:
        if self._check is None:
            return RuntimeVerdict(self._runtime, "not-run", "the check was turned off")
        if self._runtime == REFERENCE and self._report["status"] != "verified":
            return RuntimeVerdict(self._runtime, "not-run", self._report["message"])
        return self._check.run_in(self._runtime, path, locate, lossy=self._options.fp16 or bool(plan.then))

    def _fail(self, verdict: RuntimeVerdict, suspects: list[Node], advice: str) -> None:
        node, operator = (suspects[0].label, suspects[0].operator.name) if suspects else ("", "")
        remark = Remark(source=self._runtime, node=node, operator=operator, reason=str(verdict))
        self._report["violations"].append(remark)
        target_unmet(f"the result is {_located(verdict, suspects)}. {advice}", self._options, self._report)

    def _do_without(self, candidate: Candidate, verdict: RuntimeVerdict) -> None:
        """With no run to go by, all that the target says must hold."""
        options, report, words = self._options, self._report, f"the result was {verdict}"
        report["warnings" if options.verify else "notes"].append(words)
        if options.verify and not report["violations"]:
            enforce_target(candidate, options, report, in_full=True)
        if options.verify and options.strict:
            raise UnverifiedError(f"--strict asks for a run, and {words}")

    def _respelling(
        self, candidate: Candidate, verdict: RuntimeVerdict, suspects: list[Node]
    ) -> Respelling | None:
        if verdict.cut_short or len(self._respelt) >= MAX_RESPELLINGS:
            return None
        self._progress("trying other spellings")
        respeller = Respeller(candidate, self._replay, self._options)
        found = next(filter(None, map(respeller.without, suspects)), None)
        return found or respeller.undoing(lambda path: self._run(path, candidate.plan).failed)


def verdict_with_runtime(
    verdict: Verdict, check: Check, path: Path, model: Model, options: Options, report: ModelReport
) -> Verdict:
    """Return what holds of another tool's model once it has also run in `options.runtime`."""
    assert options.runtime is not None
    if verdict.status != "verified" and options.runtime == REFERENCE:
        return verdict
    found = check.run_in(options.runtime, path, lossy=bool(options.max_error))
    report["runtime"] = found.to_json()
    if found.status == "right":
        return verdict
    reason = (
        f"the second model {'is' if found.failed else 'was'} {_located(found, suspects_in(model, found))}"
    )
    return Verdict("mismatch" if found.failed else "unverified", reason, cut_short=found.cut_short)


def suspects_in(model: Model, verdict: RuntimeVerdict) -> list[Node]:
    makers = {value.name: node for node in model.graph.all_nodes() for value in node.outputs if value.name}
    return [makers[name] for name in verdict.suspects if name in makers]


def _located(verdict: RuntimeVerdict, suspects: list[Node]) -> str:
    if not suspects:
        return str(verdict)
    others = "".join(f" or {node.label!r}" for node in suspects[1:3])
    return f"{verdict}, at the {suspects[0].operator.name} node {suspects[0].label!r}{others}"


def _advice(verdict: RuntimeVerdict) -> str:
    if verdict.cut_short:
        return "--check-timeout and --check-memory allow more."
    flags = " ".join(f"--input-shape {shape}" for shape in verdict.shapes[:4])
    return "No other spelling helped." + (f" It may need fixed shapes, as with {flags}" if flags else "")
