"""The stages of one optimization, in order: load, calibrate, rewrite, stage, judge, gate and commit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from onnxfold.errors import (
    GateError,
    InternalError,
    MismatchError,
    OptionError,
    TooLargeError,
    UnverifiedError,
)
from onnxfold.io import ModelSource, StagedOutput, scratch_folder
from onnxfold.io.stamps import Stamps
from onnxfold.ir import Model
from onnxfold.pipeline.calibration import calibrate
from onnxfold.pipeline.checking import LazyCheck, weights_mode
from onnxfold.pipeline.dead_ends import undo_dead_ends
from onnxfold.pipeline.fitting import Fitted, check_edits, fit_inputs
from onnxfold.pipeline.gates import enforce_limits, enforce_target, target_objection, without_target_opset
from onnxfold.pipeline.search import Candidate, Judge, Replay, search
from onnxfold.pipeline.selection import make_plan
from onnxfold.pipeline.watch import Watch
from onnxfold.report.figures import record_figures, record_log, warn_of_unknown_operators
from onnxfold.report.schema import ModelReport
from onnxfold.rewrite import Plan
from onnxfold.rewrite.log import Log
from onnxfold.settings.options import CheckOptions, Options

if TYPE_CHECKING:
    from onnxfold.pipeline.provider import TargetProvider
    from onnxfold.pipeline.runtime_judge import RuntimeJudge
    from onnxfold.pipeline.speed import Baseline
    from onnxfold.verification import Check


class Optimization:
    """Fills in the report as it goes, so that a failure reports all that came before it."""

    def __init__(
        self,
        source: ModelSource,
        output: Path | None,
        options: Options,
        report: ModelReport,
        progress: Callable[[str], None],
        provider: TargetProvider | None = None,
    ) -> None:
        self._provider = provider
        self._source, self._output = source, None if options.check else output
        self._options, self._report, self._progress = options, report, progress
        self.replay = Replay(source, options.allow_outside_weights)
        self._watch = Watch(self.replay, options, report, output)
        self.written: Stamps = {}

    def run(self, check: LazyCheck) -> Model:
        try:
            return self._run(check)
        except (GateError, InternalError, MismatchError, OptionError, UnverifiedError) as error:
            if self._report["nodes_before"] is not None:  # Else it is about the options alone.
                error.args = (f"{self._report['source']}: {error}",)
            raise

    def _run(self, lazy_check: LazyCheck) -> Model:
        options, report = self._options, self._report
        plan = self._load()
        fitted = fit_inputs(self._source, self.replay, plan, options)
        check, rollback = None, None
        if options.verify:
            from onnxfold.pipeline.rollback import Rollback

            check = lazy_check.start(check_edits(self.replay, options), fitted)
            rollback = Rollback(check, self.replay, options, report, self._progress)
        in_runtime = self._runtime_judge(plan, check)
        judges: list[Judge] = [
            lambda candidate: undo_dead_ends(candidate, options),
            lambda candidate: enforce_target(candidate, options, report),
            *filter(None, [rollback, in_runtime]),
        ]
        with ExitStack() as resources:
            baseline = self._baseline(plan, check, fitted.inputs, resources)
            if baseline is not None and self._tunes(plan):
                from onnxfold.pipeline.tuning.judge import Tuner

                judges.append(
                    Tuner(baseline, rollback, in_runtime, self.replay, options, report, self._progress)
                )
            if baseline is not None and options.quantize:
                judges = self._then_quantizing(judges, baseline, in_runtime, resources)
            result = resources.enter_context(search(plan, partial(self._make, fitted), judges))
            if baseline is not None and (self._tunes(plan) or options.min_speedup is not None):
                from onnxfold.pipeline.speed import enforce_speedup

                enforce_speedup(result, baseline, options, report, self._progress)
            if check is not None:
                check.close()  # Windows cannot replace or delete files that the worker has mapped.
            if self._provider is not None:
                self._provider.conclude(result.model, report)
            enforce_limits(result, options, report)
            if self._output is not None:
                self._commit(result.staged())
            return result.model

    def _runtime_judge(self, plan: Plan, check: Check | None) -> RuntimeJudge | None:
        if not (runtime := self._options.runtime or plan.target.run_in):
            return None
        from onnxfold.pipeline.runtime_judge import RuntimeJudge

        return RuntimeJudge(runtime, check, self.replay, self._options, self._report, self._progress)

    def _baseline(
        self, plan: Plan, check: Check | None, inputs: CheckOptions, resources: ExitStack
    ) -> Baseline | None:
        if not self._options.is_timed:
            return None
        from onnxfold.pipeline.speed import Baseline

        baseline = Baseline(self._source, self.replay, plan, self._options, check, inputs)
        return resources.enter_context(baseline)

    def _tunes(self, plan: Plan) -> bool:
        """Times in float on this processor say nothing of Q/DQ throughout on a device that wants that."""
        options = self._options
        return options.tune and not (options.quantize and plan.target.is_slow_at("float-arithmetic"))

    def _then_quantizing(
        self, exact: list[Judge], baseline: Baseline, in_runtime: RuntimeJudge | None, resources: ExitStack
    ) -> list[Judge]:
        """The judges of the exact result fall silent after it. The target and its runtime still object."""
        from onnxfold.pipeline.quantization.judge import Quantizer

        options, report = self._options, self._report
        objectors: list[Callable[[Candidate], str | None]] = [
            lambda lossy: target_objection(lossy, options, report),
            *([in_runtime.objection] if in_runtime else []),
        ]
        quantizer = Quantizer(baseline, objectors, options, report, self._progress)
        return [*map(quantizer.before, exact), resources.enter_context(quantizer)]

    def _load(self) -> Plan:
        """Return the first plan to try."""
        plan = make_plan(self._options)  # Bad options fail before a slow load.
        self._progress("loading")
        source = self.replay.source()
        record_figures(self._report, "before", source)
        if plan.target.max_opset is not None:
            plan = make_plan(self._options, source.opset)
        if source.proto.training_info:
            if any(selected.requested and not selected.by_target for selected in plan.passes):
                raise OptionError("it has training graphs, which an edit or a lowering would break.")
            return plan._replace(passes=[])
        # Without outputs every node is dead, and an empty graph does not load.
        return plan if source.graph.outputs or self._options.outputs else plan._replace(passes=[])

    @contextmanager
    def _make(self, fitted: Fitted, plan: Plan) -> Iterator[Candidate]:
        """Editing comes first in the rewrite, and reducing the precision last."""
        report = self._report
        self._progress("rewriting")
        plan, model, log = self._rewrite(plan, fitted.inputs)
        record_figures(report, "after", model)
        record_log(report, log, model)
        report["warnings"] += fitted.warnings
        warn_of_unknown_operators(report, self._options.keep_ops)
        if self._options.max_error and not (self._options.quantize or self._options.fp16):
            report["warnings"].append("--max-error is not used, since only --quantize and --fp16 spend it.")
        report["status"], report["message"] = "unverified", "the check was turned off"
        report["runtime"] = None
        with ExitStack() as files:
            yield Candidate(plan, model, log, cache(lambda: self._stage(model, plan, files)))

    def _rewrite(self, plan: Plan, inputs: CheckOptions) -> tuple[Plan, Model, Log]:
        try:
            plan = calibrate(plan, self.replay, inputs)
            return plan, *self._watch.rewrite(plan)
        except GateError as error:
            if (lesser := without_target_opset(plan, self._options)) is None:
                raise
            plan, model, log = self._rewrite(lesser, inputs)
            log.warnings[str(error)] = None
            return plan, model, log

    def _stage(self, model: Model, plan: Plan, files: ExitStack) -> StagedOutput:
        self._progress("writing")
        path = self._output or files.enter_context(scratch_folder()) / "model.onnx"
        try:
            staged = files.enter_context(StagedOutput(model, path, weights_mode(plan, self._options.weights)))
        except TooLargeError:
            if not plan.target.inline_weights:
                raise
            raise TooLargeError(
                f"{self._report['source']}: {plan.target.name} needs its weights inline, where they would be "
                "over protobuf's limit of 2 GB. Split the model, or try --fp16."
            ) from None
        self._report["bytes_after"] = staged.nbytes
        return staged

    def _commit(self, staged: StagedOutput) -> None:
        staged.commit()
        self._report["output"], self._report["bytes_after"] = str(self._output), staged.nbytes
        self._report["warnings"] += filter(None, [staged.notice])
        self.written = staged.written
