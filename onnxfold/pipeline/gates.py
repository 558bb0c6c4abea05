"""Targets and limits: what a result must meet before it is written."""

from __future__ import annotations

from onnxfold.errors import GateError, UnverifiedError
from onnxfold.infer import Inference
from onnxfold.pipeline.search import Candidate
from onnxfold.report.schema import ModelReport, Remark
from onnxfold.rewrite import Phase, Plan
from onnxfold.settings.options import Options
from onnxfold.target import Target


def binding_part(target: Target, options: Options) -> Target:
    """What a probe found is no gate where the result will be run in that runtime."""
    will_run = options.verify and target.run_in and options.runtime in (None, target.run_in)
    return target.without_probed() if will_run else target


def enforce_target(
    candidate: Candidate, options: Options, report: ModelReport, in_full: bool = False
) -> None:
    """The first judge, as it runs nothing. It has no other plan to offer."""
    model, target = candidate.model, candidate.plan.target
    target = target if in_full else binding_part(target, options)
    if not target.is_gate:
        return
    if not model.rewritten:
        Inference(model).infer_all()
    excuses = {remark["node"]: remark for remark in report["left_alone"]}
    report["violations"] = []  # Those of an earlier candidate.
    for node, operator, reason in target.violations(model):
        if excuse := excuses.get(node):
            reason += f"; {excuse['source']} left it alone: {excuse['reason']}"
        report["violations"].append(Remark(source=target.name, node=node, operator=operator, reason=reason))
    if violations := report["violations"]:
        first = violations[0]
        where = f"{first['node']!r}: " if first["node"] else ""
        more = f" (and {len(violations) - 1} more)" if len(violations) > 1 else ""
        target_unmet(f"the target {target.name} is not met: {where}{first['reason']}{more}", options, report)


def target_objection(
    lossy: Candidate, options: Options, report: ModelReport, in_full: bool = False
) -> str | None:
    """The same gate for the quantizer's results, which have other forms to fall back on."""
    try:
        enforce_target(lossy, options, report, in_full)
    except GateError as error:
        return f"in the quantized model, {error}"
    return None


def target_unmet(message: str, options: Options, report: ModelReport) -> None:
    """Fail the run; under --best-effort, only warn."""
    if not options.best_effort:
        raise GateError(message)
    report["warnings"].append(message)


def without_target_opset(plan: Plan, options: Options) -> Plan | None:
    """Return the plan to fall back on if the model cannot reach an opset that it need not have."""
    passes = [selected for selected in plan.passes if selected.definition.phase is not Phase.OPSET]
    is_free = any(each.by_target for each in plan.passes if each.definition.phase is Phase.OPSET)
    may_stay = (options.best_effort or is_free) and options.opset is None and len(passes) < len(plan.passes)
    return plan._replace(passes=passes) if may_stay else None


def enforce_limits(result: Candidate, options: Options, report: ModelReport) -> None:
    """These hold for the search's last candidate alone."""
    _enforce_budget("nodes", report["nodes_after"] or 0, options.max_nodes, report)
    if options.max_bytes is not None or options.check:  # --check tells the size, too.
        _enforce_budget("bytes", result.staged().nbytes, options.max_bytes, report)
    if options.strict and options.verify and report["status"] == "unverified":
        raise UnverifiedError(f"unverified, which --strict does not allow: {report['message']}")


def _enforce_budget(unit: str, amount: int, limit: int | None, report: ModelReport) -> None:
    if limit is not None and amount > limit:
        reason = f"the result has {amount:,} {unit}, and --max-{unit} allows {limit:,}"
        budget_unmet(f"max-{unit}", reason, report)


def budget_unmet(option: str, reason: str, report: ModelReport) -> None:
    report["violations"].append(Remark(source=option, node="", operator="", reason=reason))
    raise GateError(reason)
