"""The record of a run: what was rewritten, what was left alone, and what the user should know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxfold.ir import Node

MAX_SKETCH_NODES = 24


class Rewrite(NamedTuple):
    """One commit. A whole-graph step has no nodes, and -1 for its origin."""

    pass_name: str
    rule: str
    origin: int
    requested: bool
    nodes: tuple[str, ...] = ()  # Labels of the node that the rule ran on, then of those that went.
    values: tuple[str, ...] = ()  # Names of the values that were replaced.


class Skip(NamedTuple):
    """A node that a pass left alone, and why."""

    pass_name: str
    node: str
    operator: str
    reason: str


@dataclass
class Log:
    rewrites: list[Rewrite] = field(default_factory=list)
    dead_nodes: int = 0
    skips: list[Skip] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)  # Ordered sets.
    warnings: dict[str, None] = field(default_factory=dict)
    # The first rewrite of each rule, as {"pass", "rule", "before", "after"}, for drawing.
    samples: dict[str, dict[str, Any]] = field(default_factory=dict)

    def counts_by_pass(self) -> dict[str, int]:
        return dict(Counter(rewrite.pass_name for rewrite in self.rewrites))

    def counts_by_rule(self) -> dict[str, int]:
        return dict(Counter(rewrite.rule for rewrite in self.rewrites))


def sketch(nodes: Iterable[Node]) -> list[dict[str, Any]]:
    """Describe a few nodes as plain data. `constants` names the inputs that are constant."""
    shown = sorted(nodes, key=lambda node: node.order)[:MAX_SKETCH_NODES]
    return [
        {
            "op": node.operator.name,
            "inputs": [value.name for value in node.inputs[:MAX_SKETCH_NODES] if value.name],
            "constants": [v.name for v in node.inputs[:MAX_SKETCH_NODES] if v.const is not None],
            "outputs": [value.name for value in node.outputs[:MAX_SKETCH_NODES] if value.name],
        }
        for node in shown
    ]
