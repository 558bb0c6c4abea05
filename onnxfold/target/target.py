"""A device's limits."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfold.ir import Node


@dataclass(frozen=True)
class Target:
    name: str
    denied: frozenset[str] = frozenset()

    def objection(self, node: Node) -> str | None:
        """Say why the device cannot run this node, which may be staged; None if it can."""
        return f"{self.name} lacks {node.op}" if node.op in self.denied else None
