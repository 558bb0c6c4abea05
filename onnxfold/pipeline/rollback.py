"""The judge of equal outputs. It finds the rewrite that made them differ, and leaves it out."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from onnxfold.errors import MismatchError
from onnxfold.io import StagedOutput, load_model
from onnxfold.ir import Model, Node, Value
from onnxfold.ir.tensor import CHUNK_BYTES
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.search import Candidate, Replay
from onnxfold.report.figures import record_verdict
from onnxfold.report.schema import ModelReport, RolledBack
from onnxfold.rewrite import Plan, rewrite
from onnxfold.rewrite.log import Rewrite
from onnxfold.rewrite.plan import EVERYWHERE
from onnxfold.rewrite.removal import sweep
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
        self._previewed: dict[bytes, Verdict] = {}

    def preview(self, path: Path, nbytes: int) -> Verdict:
        """Check a file that may become a candidate. If it holds all `nbytes`, no copy is checked again."""
        verdict = self._check.compare(path)
        if path.stat().st_size == nbytes:
            self._previewed[_digest(path)] = verdict
        return verdict

    def __call__(self, candidate: Candidate) -> Plan | None:
        path = candidate.staged().path
        self._progress("checking")
        previewed = self._previewed.get(_digest(path)) if self._previewed else None
        verdict = previewed or self._check.compare(path)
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
        guilty, folder = candidate.log.rewrites[position], self._options.save_repro
        stem = Path(self._report["source"]).stem
        repro = None if folder is None else _save_repro(self._replay, candidate, position, folder, stem)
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


def _digest(path: Path) -> bytes:
    from hashlib import sha256

    state = sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            state.update(chunk)
    return state.digest()


def _describe(rewrite: Rewrite) -> str:
    nodes = ", ".join(map(repr, rewrite.nodes[:4])) + (", ..." if len(rewrite.nodes) > 4 else "")
    return f"the rule {rewrite.rule} of {rewrite.pass_name}" + (f" at {nodes}" if nodes else "")


def _save_repro(replay: Replay, candidate: Candidate, position: int, folder: Path, stem: str) -> str:
    """Save the region around the rewrite as it was just before, widened until the rule fires on it."""
    plan, guilty = candidate.plan, candidate.log.rewrites[position]
    passes = [selected for selected in plan.passes if selected.definition.name == guilty.pass_name]
    size = len(guilty.nodes)
    while True:
        model, _ = replay.rewrite(plan._replace(stop_after=position))
        is_whole = guilty.origin < 0 or size >= model.graph.node_count
        if is_whole:
            break
        _keep_region(model, guilty, size)
        with temporary_file(model) as path:
            if guilty.rule in rewrite(load_model(path), Plan(passes, plan.target)).counts_by_rule():
                break
        size *= 4
    path = folder / re.sub(r"[^\w.-]", "_", f"{stem}.{guilty.rule}.{max(guilty.origin, 0)}.onnx")
    with StagedOutput(model, path) as staged:
        staged.commit()
    return str(path)


def _keep_region(model: Model, guilty: Rewrite, size: int) -> None:
    """Keep the nodes that the rewrite replaced, and about `size` nodes before them."""
    from onnxfold.passes.edit.cut import cut_graph

    main = model.graph
    touched = [
        node.within(main)
        for node in main.all_nodes()
        if node.origin == guilty.origin or any(value.name in guilty.values for value in node.outputs)
    ]
    region: list[Node] = [node for node in dict.fromkeys(touched) if node is not None]
    outputs = [value for node in region for value in node.outputs if value.uses and _has_type(value)]
    members = set(region)
    frontier: dict[Value, None] = {}
    for node in region:
        for value in node.inputs + node.captures():
            if value.producer is None or value.producer in members:
                continue
            if len(region) < size or not _has_type(value):
                region.append(value.producer)
                members.add(value.producer)
            else:
                frontier[value] = None
    read_inside = {value for node in region for value in node.inputs}
    ends = [value for value in outputs if value not in read_inside or value.name in guilty.values]
    if ends:
        cut_graph(model, [value for value in frontier if value.producer not in members], ends)
        sweep(main)


def _has_type(value: Value) -> bool:
    return bool(value.dtype) and value.shape is not None
