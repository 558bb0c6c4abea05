"""The record of a run: what was rewritten, what was left alone, and what the user should know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxfold.ir import Node, Value
from onnxfold.tuples import NamedTuple

MAX_SKETCH_NODES = 24


class Rewrite(NamedTuple):
    """One commit. A whole-graph step has no nodes, and -1 for its origin."""

    pass_name: str
    rule: str
    origin: int
    requested: bool
    nodes: tuple[str, ...] = ()  # Labels of the node that the rule ran on, then of those that went.
    values: tuple[str, ...] = ()  # Names of the values that were replaced.
    brought_in: frozenset[str] = frozenset()  # The operators that a target's lowering put in for others.


class Skip(NamedTuple):
    """A node that a pass left alone, and why."""

    pass_name: str
    node: str
    operator: str
    reason: str


@dataclass(eq=False, repr=False)
class Log:
    rewrites: list[Rewrite] = field(default_factory=list)
    dead_nodes: int = 0
    skips: list[Skip] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)  # Ordered sets.
    warnings: dict[str, None] = field(default_factory=dict)
    # The first rewrite of each rule, for drawing: its "pass" and "rule", and what `sample` gives.
    samples: dict[str, dict[str, Any]] = field(default_factory=dict)

    def counts_by_pass(self) -> dict[str, int]:
        return dict(Counter(rewrite.pass_name for rewrite in self.rewrites))

    def counts_by_rule(self) -> dict[str, int]:
        return dict(Counter(rewrite.rule for rewrite in self.rewrites))


def trace_line(number: int, rewrite: Rewrite, removed: Iterable[Node], added: Iterable[Node]) -> str:
    """Describe a rewrite by its operators. The names in it are the model's, and may hold anything."""
    head = f"{number} {rewrite.pass_name}/{rewrite.rule}"
    if not rewrite.nodes:
        return f"{head} on the whole graph"
    before, after = (
        " ".join(node.operator.name for node in sorted(nodes, key=lambda node: node.order)) or "nothing"
        for nodes in (removed, added)
    )
    return f"{head} at {rewrite.nodes[0]!r}: {before} => {after}"


def sample(
    removed: Iterable[Node], added: Iterable[Node], replacements: Mapping[Value, Value], names: Sequence[str]
) -> dict[str, Any]:
    """Describe a rewrite as plain data. `names` are those that the replaced values had before it."""
    earlier = dict(zip(replacements, names, strict=True))
    shown = list(replacements.items())[:MAX_SKETCH_NODES]
    return {
        "before": _sketch(removed, earlier),
        "after": _sketch(added, {}),
        "replaced": {earlier[old]: new.name for old, new in shown},
        "constants": [new.name for _, new in shown if new.const is not None],
    }


def _sketch(nodes: Iterable[Node], names: Mapping[Value, str]) -> list[dict[str, Any]]:
    items = []
    for node in sorted(nodes, key=lambda node: node.order)[:MAX_SKETCH_NODES]:
        inputs, outputs = (
            [(names.get(value, value.name), value) for value in values[:MAX_SKETCH_NODES] if value.name]
            for values in (node.inputs, node.outputs)
        )
        items.append(
            {
                "op": node.operator.name,
                "inputs": [name for name, _ in inputs],
                "constants": [name for name, value in inputs if value.const is not None],
                "outputs": [name for name, _ in outputs],
                "shapes": {
                    name: "x".join(str(dim) if isinstance(dim, int) else "?" for dim in value.shape)
                    for name, value in inputs + outputs
                    if value.shape is not None
                },
            }
        )
    return items
