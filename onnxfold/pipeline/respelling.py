"""Find a plan that spells a node otherwise. It knows no rule: it changes the plan, and looks at the result.

So any rule takes part that asks the target about a quirk, or whether a node is unwanted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from onnxfold.errors import GateError
from onnxfold.infer import Inference
from onnxfold.ir import Model, Node
from onnxfold.pipeline.gates import binding_part
from onnxfold.pipeline.search import Candidate, Replay
from onnxfold.pipeline.selection import retargeted
from onnxfold.rewrite import Plan
from onnxfold.rewrite.log import Rewrite
from onnxfold.rewrite.plan import EVERYWHERE
from onnxfold.settings.options import Options
from onnxfold.target.target import form_of
from onnxfold.tuples import NamedTuple

_MOST_RULES = 4  # Of those that touched a node, the last few are tried.


class Respelling(NamedTuple):
    plan: Plan
    words: str


class Respeller:
    """Each plan that it offers only adds quirks, refusals or bans, so a search cannot go in circles."""

    def __init__(self, candidate: Candidate, replay: Replay, options: Options) -> None:
        self._candidate, self._plan, self._replay, self._options = candidate, candidate.plan, replay, options
        self._violations = self._count_violations(candidate.model)

    def without(self, node: Node) -> Respelling | None:
        """Try what changes least first. Each way also serves the other nodes of the same form."""
        if not self._plan.passes:
            return None
        return self._by_quirk(node) or self._by_refusal(node) or self._by_ban(node)

    def undoing(self, fails: Callable[[Path], bool]) -> Respelling | None:
        """If the source runs right, leave out the rewrite after which it no longer does."""
        if not self._candidate.log.rewrites:
            return None
        with self._replay.as_file(self._plan._replace(stop_after=0)) as path:
            if fails(path):
                return None
        position, _ = self._replay.bisect(self._candidate, True, lambda path: fails(path) or None)
        guilty = self._candidate.log.rewrites[position]
        if position < 0 or not self._may_ban(guilty):
            return None
        # A rule that fails in one place mostly does so in others, and each would cost a bisection.
        is_again = any(rule == guilty.rule for rule, _ in self._plan.bans)
        found = self._banning(guilty, [EVERYWHERE if is_again else guilty.origin])
        return found if self._result_of(found.plan) else None

    def _by_quirk(self, node: Node) -> Respelling | None:
        target = self._plan.target

        def assuming(quirks: Sequence[str]) -> Plan:
            changed = replace(target, quirks={**target.quirks, **dict.fromkeys(quirks, True)})
            return retargeted(self._plan, changed, self._options)

        quirks = [name for name, holds in target.quirks.items() if not holds]
        if not quirks or not self._removes(assuming(quirks), node):
            return None
        while len(quirks) > 1:
            halves = quirks[: len(quirks) // 2], quirks[len(quirks) // 2 :]
            if not (half := next((half for half in halves if self._removes(assuming(half), node)), None)):
                break
            quirks = half
        return Respelling(assuming(quirks), f"Allowed for the quirk {', '.join(quirks)}")

    def _by_refusal(self, node: Node) -> Respelling | None:
        """Lowerings take such a node away, and other rules do not make one."""
        target, form = self._plan.target, form_of(node)
        plan = retargeted(self._plan, replace(target, refused=target.refused | {form}), self._options)
        if form in target.refused or not self._removes(plan, node):
            return None
        return Respelling(plan, f"Did without {node.operator.name} in this form")

    def _by_ban(self, node: Node) -> Respelling | None:
        """A rewrite may also have harmed the node by changing what it reads."""
        form = form_of(node)
        alike = [other for other in self._candidate.model.graph.all_nodes() if form_of(other) == form]
        rules = {each.rule: each for each in reversed(self._rewrites_at([node])) if self._may_ban(each)}
        everywhere = self._rewrites_at(alike)
        for rewrite in list(rules.values())[:_MOST_RULES]:
            found = self._banning(rewrite, [each.origin for each in everywhere if each.rule == rewrite.rule])
            if self._removes(found.plan, node, _with_inputs):
                return found
        return None

    def _rewrites_at(self, nodes: Sequence[Node]) -> list[Rewrite]:
        origins = {node.origin for node in nodes} - {EVERYWHERE}
        names = {value.name for node in nodes for value in (*node.inputs, *node.outputs)}
        rewrites = self._candidate.log.rewrites
        return [each for each in rewrites if each.origin in origins or not names.isdisjoint(each.values)]

    def _may_ban(self, rewrite: Rewrite) -> bool:
        by_target = any(
            each.by_target and each.definition.name == rewrite.pass_name for each in self._plan.passes
        )
        return (by_target or not rewrite.requested) and not self._plan.forbids(rewrite.rule, rewrite.origin)

    def _banning(self, rewrite: Rewrite, origins: Iterable[int]) -> Respelling:
        plan = self._plan._replace(bans=self._plan.bans | {(rewrite.rule, origin) for origin in origins})
        return Respelling(plan, f"Left out the rule {rewrite.rule} of {rewrite.pass_name}")

    def _removes(self, plan: Plan, node: Node, key: Callable[[Node], object] = form_of) -> bool:
        model, old = self._result_of(plan), key(node)
        return model is not None and not any(
            other.origin == node.origin and key(other) == old for other in model.graph.all_nodes()
        )

    def _result_of(self, plan: Plan) -> Model | None:
        """None if it would meet the target less well."""
        try:
            model, _ = self._replay.rewrite(plan)
        except GateError:
            return None
        return model if self._count_violations(model) <= self._violations else None

    def _count_violations(self, model: Model) -> int:
        if not model.rewritten:
            Inference(model).infer_all()
        return len(binding_part(self._plan.target, self._options).violations(model))


def _with_inputs(node: Node) -> object:
    return form_of(node), [value.producer and form_of(value.producer) for value in node.inputs]
