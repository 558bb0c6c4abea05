"""The judge that takes back a lowering whose own operators the target turned out to lack."""

from __future__ import annotations

from onnxfold.pipeline.gates import binding_part
from onnxfold.pipeline.search import Candidate
from onnxfold.rewrite import Plan
from onnxfold.settings.options import Options


def undo_dead_ends(candidate: Candidate, options: Options) -> Plan | None:
    """A lowering may pass through what the target lacks, as Gelu does through Erf, but may not end there.

    Each objection bans another rule at a node, so they come to an end.
    """
    plan, target = candidate.plan, binding_part(candidate.plan.target, options)
    makers = {(each.origin, op): each for each in candidate.log.rewrites for op in each.brought_in}
    if not makers:
        return None
    excuses = {}
    for node in candidate.model.graph.all_nodes():
        maker = makers.get((node.origin, node.op))
        if maker is not None and target.objects_to_operator(node):
            plan = plan.banning(maker.rule, maker.origin)
            excuses[node.origin] = maker.pass_name, f"it needs {node.op}, and {target.objection(node)}"
    return plan._replace(excuses={**plan.excuses, **excuses}) if excuses else None
