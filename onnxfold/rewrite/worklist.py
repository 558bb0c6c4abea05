"""The nodes that wait for a visit, earliest in the graph first."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from onnxfold.ir import Node

# A visit costs as much as a node has edges, and each edge can requeue it.
MANY_EDGES = 64


class Worklist:
    """A node comes before the nodes inside it, and those come before the next node.

    A node with many edges that has had its visit waits until nothing else does.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[int, tuple[int, ...], int, Node]] = []
        self._waiting: set[Node] = set()
        self._pushes = 0
        self._wide_visited: set[Node] = set()
        self._parked: list[Node] = []

    def push_all(self, nodes: Iterable[Node]) -> None:
        waiting = self._waiting
        for node in nodes:
            if node in waiting:
                continue
            waiting.add(node)
            if node in self._wide_visited:
                self._parked.append(node)
                continue
            within: tuple[int, ...] = ()
            outermost = node
            while (owner := outermost.graph.owner) is not None:
                within, outermost = (outermost.order, *within), owner
            self._pushes += 1
            heapq.heappush(self._heap, (outermost.order, within, self._pushes, node))

    def pop(self) -> Node | None:
        """Return the earliest node that is still in the graph."""
        while self._heap or self._unpark():
            node = heapq.heappop(self._heap)[3]
            self._waiting.discard(node)
            if node.attached:
                if len(node.inputs) + len(node.outputs) > MANY_EDGES:
                    self._wide_visited.add(node)
                return node
        return None

    def _unpark(self) -> bool:
        parked, self._parked = self._parked, []
        self._wide_visited.clear()
        self._waiting.difference_update(parked)
        self.push_all(parked)
        return bool(parked)
