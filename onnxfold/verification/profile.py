"""Where a run's time goes, as plain data for `bench --profile` and the reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

from onnxfold.runtimes import NodeTime


class OperatorShare(TypedDict):
    operator: str
    nodes: int
    seconds: float
    share: float


class NodeShare(TypedDict):
    name: str
    operator: str
    calls: int
    shape: list[int] | None  # Of its first output.
    seconds: float
    share: float


class Profile(TypedDict):
    """Both lists start with the slowest. Their nodes are those that the runtime's own optimizer left."""

    runs: int
    seconds: float
    operators: list[OperatorShare]
    nodes: list[NodeShare]


def summarize(runs: Sequence[Sequence[NodeTime]]) -> Profile:
    """Take each node's best run, since whatever else the machine does can only add to it."""
    best: dict[tuple[str, str], NodeShare] = {}
    for run in runs:
        totals: dict[tuple[str, str], NodeShare] = {}
        for name, operator, seconds, shape, _ in run:
            empty = NodeShare(name=name, operator=operator, calls=0, shape=shape, seconds=0.0, share=0.0)
            node = totals.setdefault((name, operator), empty)
            node["calls"] += 1
            node["seconds"] += seconds
        best |= {key: min(best.get(key, node), node, key=_seconds) for key, node in totals.items()}
    nodes = sorted(best.values(), key=_seconds, reverse=True)
    total = sum(map(_seconds, nodes))
    times: dict[str, float] = {}
    for node in nodes:
        node["share"] = node["seconds"] / (total or 1)
        times[node["operator"]] = times.get(node["operator"], 0) + node["seconds"]
    counts = Counter(node["operator"] for node in nodes)
    operators = [
        OperatorShare(operator=name, nodes=counts[name], seconds=seconds, share=seconds / (total or 1))
        for name, seconds in times.items()
    ]
    return Profile(
        runs=len(runs), seconds=total, operators=sorted(operators, key=_seconds, reverse=True), nodes=nodes
    )


def _seconds(item: NodeShare | OperatorShare) -> float:
    return item["seconds"]
