"""Load, rewrite, stage, check and commit one model, rolling back the rewrites that the check rejects."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from onnxfold.errors import GateError, InternalError, MismatchError, OptionError, UnverifiedError
from onnxfold.io import ModelSource, StagedOutput, scratch_folder
from onnxfold.io.stamps import Stamps
from onnxfold.ir import Array, Model
from onnxfold.pipeline.checking import LazyCheck
from onnxfold.pipeline.gates import enforce_bytes, enforce_graph_limits
from onnxfold.pipeline.replay import Replay
from onnxfold.pipeline.rollback import Blame, describe, find_guilty
from onnxfold.pipeline.selection import make_plan
from onnxfold.report.figures import record_figures, record_log, record_verdict, warn_of_unknown_operators
from onnxfold.report.schema import ModelReport, RolledBack
from onnxfold.rewrite import Plan
from onnxfold.rewrite.log import Log
from onnxfold.rewrite.plan import EVERYWHERE
from onnxfold.settings.options import Options
from onnxfold.verification import Check, Verdict

# Each rollback costs a bisection, so a rule that is wrong this often is left out at every node.
MAX_ROLLBACKS_PER_RULE = 3
MAX_ROLLBACKS = 24


class Optimization:
    """Fills in the report as it goes, so that a failure reports all that came before it."""

    def __init__(
        self,
        source: ModelSource,
        options: Options,
        report: ModelReport,
        check: LazyCheck,
        progress: Callable[[str], None],
    ) -> None:
        self._options = options
        self._report = report
        self._lazy_check = check
        self._progress = progress
        self._replay = Replay(source, options)
        self.written: Stamps = {}

    @property
    def read(self) -> Stamps:
        return self._replay.stamps

    def run(self, output: Path | None) -> Model:
        try:
            return self._run(None if self._options.check else output)
        except (GateError, InternalError, MismatchError, OptionError, UnverifiedError) as error:
            if self._report["nodes_before"] is not None:  # Else it is about the options alone.
                error.args = (f"{self._report['source']}: {error}",)
            raise

    def _run(self, output: Path | None) -> Model:
        options, report = self._options, self._report
        plan = make_plan(options)
        self._progress("loading")
        loaded: Model | None = self._replay.load()
        assert loaded is not None
        record_figures(report, "before", loaded)
        if plan.target.max_opset is not None:
            plan = make_plan(options, loaded.opset)
        if loaded.proto.training_info:
            if any(selected.requested and not selected.by_target for selected in plan.passes):
                raise OptionError("it has training graphs, which an edit or a lowering would break.")
            plan = plan._replace(passes=[])
        if not (
            loaded.graph.outputs or options.outputs
        ):  # Every node is dead, and an empty graph does not load.
            plan = plan._replace(passes=[])
        check = self._lazy_check.start(self._pins(loaded)) if options.verify else None
        while True:
            self._progress("rewriting")
            model, log = self._replay.rewrite(plan, loaded)
            record_figures(report, "after", model)
            record_log(report, log, model)
            warn_of_unknown_operators(report, options.keep_ops)
            enforce_graph_limits(model, plan.target, options, report)
            mismatch = self._deliver(model, output, check)
            if mismatch is None:
                return model
            assert check is not None
            self._progress("finding the wrong rewrite")
            plan, loaded = self._roll_back(plan, log, check, mismatch), None
            gc.collect()

    def _pins(self, model: Model) -> Mapping[str, Array]:
        options = self._options
        if not options.pin:
            return {}
        from onnxfold.passes.edit.pin import pinned_arrays

        return pinned_arrays(model, options.pin, options.input_shape, options.dim)

    def _deliver(self, model: Model, output: Path | None, check: Check | None) -> Verdict | None:
        """Stage, check and commit; or return the verdict if the outputs differ."""
        options, report = self._options, self._report
        report["status"], report["message"] = "unverified", "the check was turned off"
        if output is None and check is None and options.max_bytes is None and not options.check:
            return None
        self._progress("writing")
        with ExitStack() as resources:
            path = output or resources.enter_context(scratch_folder()) / "model.onnx"
            staged = resources.enter_context(StagedOutput(model, path, options.weights))
            report["bytes_after"] = staged.nbytes
            enforce_bytes(staged.nbytes, options, report)
            if check is not None:
                self._progress("checking")
                verdict = check.compare(staged.path)
                record_verdict(report, verdict)
                if verdict.status == "mismatch":
                    return verdict
                check.close()  # Windows cannot replace or delete files that the worker has mapped.
                if verdict.status == "unverified" and options.strict:
                    raise UnverifiedError(f"unverified, which --strict does not allow: {verdict.reason}")
            if output is not None:
                staged.commit()
                report["output"], report["bytes_after"] = str(output), staged.nbytes
                report["warnings"] += filter(None, [staged.notice])
                self.written = staged.written
        return None

    def _roll_back(self, plan: Plan, log: Log, check: Check, verdict: Verdict) -> Plan:
        """Return the plan without the first guilty rewrite, or raise where that is no way out."""
        blame = find_guilty(self._replay, plan, log, check, verdict)
        rolled_back = self._report["rolled_back"]
        if blame is None:
            raise MismatchError(f"the outputs differ even with no rewrite: {verdict.reason}")
        guilty, repro = blame.rewrite, self._save_repro(plan, blame)
        found = f"the outputs differ after {describe(guilty)}: {blame.verdict.reason}"
        if guilty.requested:
            raise MismatchError(f"{found}. You asked for that pass, so it is not rolled back.")
        if len(rolled_back) >= MAX_ROLLBACKS:
            raise MismatchError(f"{found}, even after {MAX_ROLLBACKS} rollbacks.")
        everywhere = sum(item["rule"] == guilty.rule for item in rolled_back) + 1 >= MAX_ROLLBACKS_PER_RULE
        rolled_back.append(
            RolledBack(
                pass_name=guilty.pass_name,
                rule=guilty.rule,
                nodes=list(guilty.nodes),
                everywhere=everywhere,
                reason=blame.verdict.reason,
                repro=repro,
            )
        )
        if self._options.strict:
            raise MismatchError(f"{found}. --strict allows no rollback; try --disable {guilty.pass_name}.")
        return plan._replace(bans=plan.bans | {(guilty.rule, EVERYWHERE if everywhere else guilty.origin)})

    def _save_repro(self, plan: Plan, blame: Blame) -> str | None:
        if self._options.save_repro is None:
            return None
        from onnxfold.pipeline.repro import save_repro

        stem = Path(self._report["source"]).stem
        return str(save_repro(self._replay, plan, blame, self._options.save_repro, stem))
