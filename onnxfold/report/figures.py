"""Fill in a report from a model, a rewrite log and a verdict."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

from onnx import defs

from onnxfold.errors import did_you_mean
from onnxfold.ir import Model
from onnxfold.ir.operators import NEWEST_OPSET, OLDEST_OPSET
from onnxfold.report.schema import DEAD_NODES, ModelReport, Remark
from onnxfold.rewrite.log import Log
from onnxfold.verification import Verdict


def record_figures(report: ModelReport, side: str, model: Model) -> None:
    """Record the counts of the model `before` or `after`, and its size if it is as it was loaded."""
    counts = model.operator_counts()
    fields = cast("dict[str, Any]", report)
    fields[f"operators_{side}"] = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
    fields[f"nodes_{side}"] = counts.total()
    fields[f"opset_{side}"] = model.opsets.get("")
    if model.path is None:
        fields[f"bytes_{side}"] = None if model.rewritten else model.proto.ByteSize()
    elif not model.rewritten:
        fields[f"bytes_{side}"] = sum(file.stat().st_size for file in (model.path, *model.weight_files))


def record_log(report: ModelReport, log: Log, model: Model) -> None:
    dead = {DEAD_NODES: log.dead_nodes} if log.dead_nodes else {}
    report["rewrites"] = dead | log.counts_by_pass()
    report["rules"] = log.counts_by_rule()
    report["samples"] = list(log.samples.values())
    report["left_alone"] = [
        Remark(source=skip.pass_name, node=skip.node, operator=skip.operator, reason=skip.reason)
        for skip in log.skips
    ]
    report["notes"], report["warnings"] = list(log.notes), list(log.warnings)
    if overridable := sum(value.stored is not None and value.const is None for value in model.graph.inputs):
        report["notes"].append(
            f"Initializers that are also inputs, and so not folded: {overridable}. "
            "--freeze-initializers makes them constants."
        )
    if "" in model.opsets and not OLDEST_OPSET <= model.opset <= NEWEST_OPSET:
        remedy = "A newer onnx package may know it." if model.opset > NEWEST_OPSET else "Export it again."
        report["warnings"].append(
            f"Opset {model.opset} is outside {OLDEST_OPSET} to {NEWEST_OPSET}, so operators are left alone. "
            + remedy
        )
    if model.proto.training_info:
        report["warnings"].append(
            "The model's training graphs refer to its values by name, so it is left alone."
        )


def warn_of_unknown_operators(report: ModelReport, kept: Iterable[str]) -> None:
    """An operator that this model lacks is no mistake, since one config serves many models."""
    present = {name.rpartition("::")[2] for name in report["operators_before"]}
    for name in kept:
        if name not in present and not defs.has(name) and not defs.has(name, "ai.onnx.ml"):
            hint = did_you_mean(name, sorted(present))
            report["warnings"].append(
                f"--keep-ops: neither ONNX nor the model has an operator {name!r}.{hint}"
            )


def record_verdict(report: ModelReport, verdict: Verdict) -> None:
    report["status"], report["message"], report["check"] = verdict.status, verdict.reason, verdict.to_json()
    report["accuracy"] = verdict.accuracy and verdict.accuracy.to_json()
