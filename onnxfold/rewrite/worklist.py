"""The nodes that wait for a visit, earliest in the graph first."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from onnxfold.ir import Node


class Worklist:
    """A node comes before the nodes inside it, and those come before the next node."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[int, ...], int, Node]] = []
        self._waiting: set[Node] = set()
        self._pushes = 0

    def push_all(self, nodes: Iterable[Node]) -> None:
        waiting = self._waiting
        for node in nodes:
            if node in waiting:
                continue
            waiting.add(node)
            position: tuple[int, ...] = (node.order,)
            owner = node.graph.owner
            while owner is not None:
                position, owner = (owner.order, *position), owner.graph.owner
            self._pushes += 1
            heapq.heappush(self._heap, (position, self._pushes, node))

    def pop(self) -> Node | None:
        """Return the earliest node that is still in the graph."""
        while self._heap:
            node = heapq.heappop(self._heap)[2]
            self._waiting.discard(node)
            if node.attached:
                return node
        return None
