"""Make the file that a choice of alternatives leads to, unless it breaks what the user asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from onnxfold.errors import GateError, InternalError, OptionError, OutputError
from onnxfold.infer import Inference
from onnxfold.io import StagedOutput, scratch_folder
from onnxfold.ir import Model
from onnxfold.pipeline.calibration import calibrate
from onnxfold.pipeline.checking import weights_mode
from onnxfold.pipeline.gates import without_target_opset
from onnxfold.pipeline.search import Candidate, Replay
from onnxfold.pipeline.selection import make_plan, retargeted
from onnxfold.pipeline.tuning.alternatives import Alternative, settings_of
from onnxfold.rewrite import Plan
from onnxfold.settings.layers import overlaid
from onnxfold.settings.options import CheckOptions, Options
from onnxfold.tuples import NamedTuple


class UnfitError(Exception):
    """A choice cannot be the result, however fast."""


class Outline(NamedTuple):
    """Equal for results that would take the same time."""

    opset: int
    nodes: tuple[
        tuple[str, ...], ...
    ]  # The operator, then the type and shape of each constant that it reads.

    def replaced_in(self, other: Outline) -> set[str]:
        """Return the operators of the nodes that the other lacks."""
        return {node[0] for node in Counter(self.nodes) - Counter(other.nodes)}


class Entrant(NamedTuple):
    choice: tuple[Alternative, ...]
    plan: Plan
    path: Path
    nbytes: int
    graph: Outline
    discard: Callable[[], None]  # Deletes its files.


class Entrants:
    """The files last until `files` is closed, if they are not discarded before."""

    def __init__(
        self, default: Candidate, replay: Replay, options: Options, inputs: CheckOptions, files: ExitStack
    ) -> None:
        self._inputs = inputs
        self._replay, self._options, self._files = replay, options, files
        self._source_opset, self._opset = replay.source().opset, default.model.opset
        self._violations = _violations(default.plan, default.model)  # Only --best-effort leaves any.
        self._nodes, self._bytes = default.model.operator_counts().total(), default.staged().nbytes
        self.default = Entrant(
            (), default.plan, default.staged().path, self._bytes, _outline(default.model), lambda: None
        )

    def enter(self, choice: tuple[Alternative, ...], unless: Callable[[Outline], bool]) -> Entrant | None:
        """Return None if its graph is not worth a file. Raises UnfitError."""
        options = overlaid(self._options, settings_of(choice))
        try:
            plan = self._plan_for(options)
            model, _ = self._replay.rewrite(calibrate(plan, self._replay, self._inputs))
        except (GateError, InternalError, OptionError) as error:
            raise UnfitError(str(error)) from None
        if unless(graph := _outline(model)):
            return None
        if _violations(plan, model) > self._violations:
            raise UnfitError(f"the target {plan.target.name} would not be met")
        _hold_to_budget("nodes", model.operator_counts().total(), self._nodes, options.max_nodes)
        files = self._files.enter_context(ExitStack())
        folder = files.enter_context(scratch_folder())
        try:
            staged = files.enter_context(
                StagedOutput(model, folder / "model.onnx", weights_mode(plan, options.weights))
            )
            _hold_to_budget("bytes", staged.nbytes, self._bytes, options.max_bytes)
        except (OutputError, UnfitError) as error:
            files.close()
            raise UnfitError(str(error)) from None
        return Entrant(choice, plan, staged.path, staged.nbytes, graph, files.close)

    def _plan_for(self, options: Options) -> Plan:
        """Keep what the other judges have learned, and what --best-effort has given up."""
        judged = self.default.plan
        plan = make_plan(options, self._source_opset)._replace(bans=judged.bans, excuses=judged.excuses)
        if (target := replace(judged.target, portable=plan.target.portable)) != plan.target:
            plan = retargeted(plan, target, options)
        is_above = self._opset > (plan.target.max_opset or self._opset)
        return (is_above and without_target_opset(plan, options)) or plan


def _violations(plan: Plan, model: Model) -> int:
    if not plan.target.is_gate:
        return 0
    if not model.rewritten:
        Inference(model).infer_all()
    return len(plan.target.violations(model))


def _hold_to_budget(unit: str, amount: int, default: int, limit: int | None) -> None:
    if limit is not None and amount > max(limit, default):
        raise UnfitError(f"it would have {amount:,} {unit}, and --max-{unit} allows {limit:,}")


def _outline(model: Model) -> Outline:
    nodes = model.graph.all_nodes()
    return Outline(
        model.opset, tuple((node.op, *(repr(value.const) for value in node.inputs)) for node in nodes)
    )
