"""Targets and budgets: what a result must meet before it is written."""

from __future__ import annotations

from onnxfold.errors import GateError
from onnxfold.infer import Inference
from onnxfold.ir import Model
from onnxfold.report.schema import ModelReport, Remark
from onnxfold.settings.options import Options
from onnxfold.target import Target


def enforce_graph_limits(model: Model, target: Target, options: Options, report: ModelReport) -> None:
    if target.is_gate:
        if not model.rewritten:
            Inference(model).infer_all()
        excuses = {remark["node"]: remark for remark in report["left_alone"]}
        for node, operator, reason in target.violations(model):
            if excuse := excuses.get(node):
                reason += f"; {excuse['source']} left it alone: {excuse['reason']}"
            report["violations"].append(
                Remark(source=target.name, node=node, operator=operator, reason=reason)
            )
        if violations := report["violations"]:
            first = violations[0]
            where = f"{first['node']!r}: " if first["node"] else ""
            more = f" (and {len(violations) - 1} more)" if len(violations) > 1 else ""
            raise GateError(f"the target {target.name} is not met: {where}{first['reason']}{more}")
    _enforce_budget("max-nodes", report["nodes_after"] or 0, options.max_nodes, "nodes", report)


def enforce_bytes(size: int, options: Options, report: ModelReport) -> None:
    _enforce_budget("max-bytes", size, options.max_bytes, "bytes", report)


def _enforce_budget(name: str, amount: int, limit: int | None, unit: str, report: ModelReport) -> None:
    if limit is not None and amount > limit:
        reason = f"the result has {amount:,} {unit}, and --{name} allows {limit:,}"
        report["violations"].append(Remark(source=name, node="", operator="", reason=reason))
        raise GateError(reason)
