"""Run a plan's passes on a model, each stage to a fixed point."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import groupby

from onnxfold.errors import InternalError, OnnxfoldError
from onnxfold.ir import Model, Node, Value
from onnxfold.rewrite import normal_form
from onnxfold.rewrite.builder import Builder
from onnxfold.rewrite.context import Context
from onnxfold.rewrite.log import Log, Rewrite, Skip, sample, trace_line
from onnxfold.rewrite.patch import Patch
from onnxfold.rewrite.plan import EVERYWHERE, Plan, Selected
from onnxfold.rewrite.registry import ANY_OPERATOR, Phase, Rule, RuleFunction, load_deferred, name_of
from onnxfold.rewrite.removal import is_dead, let_go_of_weights, remove_dead, sweep
from onnxfold.rewrite.worklist import Worklist

# No sound chain of rewrites on one node is this long: rules are undoing each other.
MAX_GENERATIONS = 300
# A value with more readers than this gains nothing by losing one, so they are not visited again.
FEW_READERS = 2
MAX_CONFIRMATIONS = 8

ActiveRule = tuple[RuleFunction, Selected, Rule]


def rewrite(model: Model, plan: Plan) -> Log:
    """Rewrite the model in place. An empty plan changes nothing at all."""
    if not plan.passes:
        return Log()
    context = Context(model, plan)
    normal_form.enter(context)
    _Driver(context).run()
    for selected in plan.passes:
        for finish in selected.definition.finishers:
            finish(context)
    normal_form.leave(context)
    return context.log


class _RuleTable(dict[str, list[ActiveRule]]):
    """The rules to try on each operator, in the order of the passes."""

    def __init__(self, passes: Iterable[Selected], model: Model) -> None:
        self._passes, self._model = list(passes), model
        self._registered: dict[str, list[ActiveRule]] = {}

    def __missing__(self, op: str) -> list[ActiveRule]:
        if load_deferred(op, self._model.opset) or not self._registered:
            self._registered = _by_operator(self._passes)
        self[op] = self._registered.get(op, self._registered[ANY_OPERATOR])
        return self[op]


def _by_operator(passes: Iterable[Selected]) -> dict[str, list[ActiveRule]]:
    general: list[ActiveRule] = []
    table = {ANY_OPERATOR: general}
    for selected in passes:
        for rule in selected.definition.rules:
            active = rule.function, selected, rule
            for op in table if ANY_OPERATOR in rule.operators else set(rule.operators):
                if op not in table:
                    table[op] = list(general)
                table[op].append(active)
    return table


class _Driver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._plan = context.plan
        self._log = context.log
        self._graph = context.model.graph
        self._build = Builder(context)
        self._worklist = Worklist()
        self._stale: set[Node] = set()
        self._skips: dict[Node, Skip] = {}
        self._rules = _RuleTable([], context.model)
        self._guards = [guard for each in self._plan.passes for guard in each.definition.guards]
        self._is_selective = bool(self._plan.bans) or any(each.by_target for each in self._plan.passes)

    def run(self) -> None:
        active: list[Selected] = []
        self._mark_all_stale()
        for phase, group in groupby(self._plan.passes, key=lambda selected: selected.definition.phase):
            starting = list(group)
            active += starting
            self._rules = _RuleTable(active, self._context.model)
            changed = [self._run_steps(selected) for selected in starting]
            self._context.sensitivity = None  # Steps edit in place, and the last phase may have freed values.
            if phase is Phase.EDIT:
                continue
            if phase is not Phase.SIMPLIFY and self._stale:  # Later rules also look at what follows a node.
                self._context.inference.infer_all()
            fresh = self._rules if any(changed) or self._stale else _RuleTable(starting, self._context.model)
            self._drain([node for node in self._everything() if fresh[node.op] or node in self._stale])
            self._stale.clear()  # Only removed nodes are left, for which the next phase need not infer anew.
        self._confirm()
        for node in self._graph.all_nodes() if self._plan.excuses else ():
            if (excuse := self._plan.excuses.get(node.origin)) and self._context.is_unwanted(node):
                self._skips.setdefault(node, Skip(excuse[0], node.label, node.operator.name, excuse[1]))
        self._log.skips = [skip for node, skip in self._skips.items() if node.attached]

    def _everything(self) -> list[Node]:
        return [node for graph in self._graph.graphs() for node in [*graph, graph.sink]]

    def _mark_all_stale(self) -> None:
        self._stale = set(self._everything())

    def _is_stopped(self) -> bool:
        return self._plan.stop_after is not None and len(self._log.rewrites) >= self._plan.stop_after

    def _run_steps(self, selected: Selected) -> bool:
        definition = selected.definition
        before = len(self._log.rewrites)
        for step in definition.steps:
            name = name_of(step)
            # Edits define the interface, so a replay that stops early still needs them.
            if definition.phase is not Phase.EDIT and (self._is_stopped() or self._plan.forbids(name)):
                continue
            if step(self._context):
                self._record(Rewrite(definition.name, name, EVERYWHERE, selected.requested))
                sweep(self._graph)
                self._mark_all_stale()
        return len(self._log.rewrites) > before

    def _confirm(self) -> None:
        """Look at the result as a second run would, with all facts inferred anew, until nothing changes.

        This also serves the rules that look further than the neighbours which a change requeues.
        """
        for _ in range(MAX_CONFIRMATIONS):
            self._context.reset_facts()
            self._stale.clear()
            if not self._drain(self._graph.all_nodes()):
                return

    def _drain(self, nodes: list[Node]) -> bool:
        """Visit these nodes and all that their rewrites affect; tell whether anything was rewritten."""
        before = len(self._log.rewrites)
        while nodes:
            self._worklist.push_all(nodes)
            while (node := self._worklist.pop()) is not None:
                self._visit(node)
            # Going back for each thing that a late node teaches about early ones would be quadratic.
            nodes = [reader for value in self._context.inference.take_revised() for reader, _ in value.uses]
            self._stale.update(nodes)
        return len(self._log.rewrites) > before

    def _visit(self, node: Node) -> None:
        if not node.op:
            owner = node.graph.owner
            if owner is not None:
                self._requeue([owner], stale=node in self._stale)
            self._stale.discard(node)
            return
        if is_dead(node):
            released: dict[Value, None] = {}
            self._log.dead_nodes += len(remove_dead([node], released))
            self._requeue_released(released)
            return
        if node in self._stale:
            self._infer(node)
        if node in self._context.kept or (self._plan.stop_after is not None and self._is_stopped()):
            return
        self._skips.pop(node, None)
        build, rules = self._build, self._rules[node.op]
        if node.frozen or self._is_selective:
            rules = [active for active in rules if self._may_try(node, *active[1:])]
        build.start(node)
        for function, selected, rule in rules:
            if build.is_touched:
                build.start(node)
            try:
                if (outcome := function(node, build)) is None:
                    continue
                patch = self._checked(node, outcome, selected, rule)
            except (OnnxfoldError, MemoryError, OSError):
                raise
            except Exception as error:
                # Nothing is committed yet, so the model is whole: a malformed node or a faulty rule
                # costs one rewrite and not the run.
                if self._plan.debug:
                    raise
                failure = f"internal error: the rule {rule.name} failed on {node.label!r}"
                cause = f"({type(error).__name__}: {error}). --debug shows where"
                if self._plan.strict:
                    advice = f"--disable {selected.definition.name} leaves it out"
                    raise InternalError(f"{failure} {cause}, and {advice}.") from error
                self._context.warn(f"{failure} and was skipped {cause}.")
                continue
            if patch is not None:
                self._commit(node, patch, selected, rule)
                return

    def _may_try(self, node: Node, selected: Selected, rule: Rule) -> bool:
        if node.frozen and not rule.keeps_bits:
            return False
        if self._plan.forbids(rule.name, node.origin):
            return False
        is_lowering = selected.by_target and node.op in selected.definition.removes
        return not is_lowering or self._context.is_unwanted(node)

    def _infer(self, node: Node) -> None:
        self._stale.discard(node)
        if self._context.inference.infer(node):
            self._requeue([reader for value in node.outputs for reader, _ in value.uses], stale=True)

    def _checked(
        self, node: Node, outcome: Value | Mapping[Value, Value] | str, selected: Selected, rule: Rule
    ) -> Patch | None:
        if isinstance(outcome, str):
            self._skips[node] = Skip(selected.definition.name, node.label, node.operator.name, outcome)
            return None
        patch = Patch(self._build, {node.output: outcome} if isinstance(outcome, Value) else outcome)
        if not patch.is_acceptable(lowering=selected.lowers):
            return None
        if selected.definition.default and patch.adds_fragile_form():  # Other passes were asked for.
            return None
        if rule.may_round and not selected.requested and not patch.may_round():
            return None
        if not selected.requested and not all(guard(patch, self._context) for guard in self._guards):
            return None
        if node.generation >= MAX_GENERATIONS:
            raise RuntimeError("rules keep rewriting this node")
        return patch

    def _commit(self, node: Node, patch: Patch, selected: Selected, rule: Rule) -> None:
        values = tuple(value.name for value in patch.replacements)
        label = node.label
        done = patch.commit()
        node.generation += 1
        # A chain of rewrites that keeps consuming source nodes is progress, however long it is.
        generation = min(other.generation for other in (node, *done.removed)) + 1
        added = [inner for outer in done.added for inner in outer.walk()]
        for inner in added:
            inner.generation = generation
        nodes = (label, *[other.label for other in done.removed if other is not node])
        name = selected.definition.name
        entry = Rewrite(name, rule.name, node.origin, selected.requested, nodes, values)
        if selected.by_target:
            had = {inner.op for outer in done.removed for inner in outer.walk()}
            entry = entry._replace(brought_in=frozenset(inner.op for inner in added) - had)
        self._record(entry, done.removed, done.added)
        if rule.name not in self._log.samples:
            drawing = sample(done.removed, done.added, patch.replacements, values)
            self._log.samples[rule.name] = {"pass": name, "rule": rule.name, **drawing}
        self._requeue(added, stale=True)
        self._requeue([v.producer for new in done.added for v in new.inputs if v.producer is not None])
        self._requeue(done.stale, stale=True)
        self._requeue([node, *done.redirected])
        self._requeue_released(done.released)
        let_go_of_weights(done.removed)

    def _record(self, entry: Rewrite, removed: Iterable[Node] = (), added: Iterable[Node] = ()) -> None:
        self._log.rewrites.append(entry)
        if self._plan.trace is not None:
            self._plan.trace(trace_line(len(self._log.rewrites), entry, removed, added))

    def _requeue(self, nodes: list[Node], stale: bool = False) -> None:
        if stale:
            self._stale.update(nodes)
        self._worklist.push_all(nodes)

    def _requeue_released(self, values: Iterable[Value]) -> None:
        nodes: list[Node] = []
        for value in values:
            if len(value.uses) <= FEW_READERS:
                nodes += [reader for reader, _ in value.uses]
                nodes += [value.producer] if value.producer else []
        self._worklist.push_all(nodes)
