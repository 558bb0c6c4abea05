"""The judge of equal outputs. It finds the rewrite that made them differ, and leaves it out."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from onnxfold.errors import MismatchError
from onnxfold.pipeline.replay import Replay
from onnxfold.pipeline.search import Candidate
from onnxfold.report.figures import record_verdict
from onnxfold.report.schema import ModelReport, RolledBack
from onnxfold.rewrite import Plan
from onnxfold.rewrite.log import Rewrite
from onnxfold.rewrite.plan import EVERYWHERE
from onnxfold.settings.options import Options
from onnxfold.verification import Check, Verdict

# Each rollback costs a bisection, so a rule that is wrong this often is left out at every node.
MAX_ROLLBACKS_PER_RULE = 3
MAX_ROLLBACKS = 24


class Rollback:
    def __init__(
        self,
        check: Check,
        replay: Replay,
        options: Options,
        report: ModelReport,
        progress: Callable[[str], None],
    ) -> None:
        self._check, self._replay, self._options = check, replay, options
        self._report, self._progress = report, progress

    def __call__(self, candidate: Candidate) -> Plan | None:
        path = candidate.staged().path
        self._progress("checking")
        verdict = self._check.compare(path)
        record_verdict(self._report, verdict)
        if verdict.status != "mismatch":
            return None
        self._progress("finding the wrong rewrite")
        position, verdict = self._replay.bisect(candidate, verdict, self._mismatch)
        if position < 0:
            raise MismatchError(f"the outputs differ even with no rewrite: {verdict.reason}")
        return self._without(candidate, position, verdict.reason)

    def _mismatch(self, path: Path) -> Verdict | None:
        verdict = self._check.compare(path)
        return verdict if verdict.status == "mismatch" else None

    def _without(self, candidate: Candidate, position: int, reason: str) -> Plan:
        """Return the plan without the guilty rewrite, or raise where that is no way out."""
        guilty, repro = candidate.log.rewrites[position], self._save_repro(candidate, position)
        rolled_back = self._report["rolled_back"]
        found = f"the outputs differ after {_describe(guilty)}: {reason}"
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
                reason=reason,
                repro=repro,
            )
        )
        if self._options.strict:
            raise MismatchError(f"{found}. --strict allows no rollback; try --disable {guilty.pass_name}.")
        return candidate.plan.banning(guilty.rule, EVERYWHERE if everywhere else guilty.origin)

    def _save_repro(self, candidate: Candidate, position: int) -> str | None:
        if self._options.save_repro is None:
            return None
        from onnxfold.pipeline.repro import save_repro

        stem = Path(self._report["source"]).stem
        return str(save_repro(self._replay, candidate, position, self._options.save_repro, stem))


def _describe(rewrite: Rewrite) -> str:
    nodes = ", ".join(map(repr, rewrite.nodes[:4])) + (", ..." if len(rewrite.nodes) > 4 else "")
    return f"the rule {rewrite.rule} of {rewrite.pass_name}" + (f" at {nodes}" if nodes else "")
