"""Which nodes a provider ran, and which onnxruntime gave to the CPU without a word."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from onnxfold.runtimes import CPU, LoadOptions, NodeTime, Profiler, RunError, Runtime, Values
from onnxfold.tuples import NamedTuple

_COPIES = ("MemcpyFromHost", "MemcpyToHost")
_MOST_SIZES = 64  # onnxruntime keeps arithmetic on shapes on the CPU by design.
_MOST_NAMED = 6


class Placement(NamedTuple):
    """It is about the nodes that onnxruntime's own optimizer left, and that ran."""

    provider: str
    nodes: int  # That the provider ran.
    on_cpu: tuple[tuple[str, str], ...]  # The name and operator of each that works on data.
    sizes: int  # Nodes on the CPU that work on a few whole numbers.
    copies: int  # Between host and device in one run, besides those of inputs and outputs.

    @property
    def ran_on(self) -> str:
        return self.provider if self.nodes else CPU

    @property
    def fallback(self) -> str | None:
        """Say what the provider did not run, if that is of note."""
        if not self.nodes:
            return f"{self.provider} ran none of the nodes, so the CPU ran them all"
        if not self.on_cpu:
            return None
        counts = Counter(operator for _, operator in self.on_cpu).most_common()
        first = {operator: name for name, operator in reversed(self.on_cpu)}
        kinds = [f"{op} {first[op]!r}" + f" and {count - 1} more" * (count > 1) for op, count in counts]
        listed = ", ".join(kinds[:_MOST_NAMED]) + ", and others" * (len(kinds) > _MOST_NAMED)
        total = self.nodes + len(self.on_cpu) + self.sizes
        return f"{len(self.on_cpu)} of {total} nodes fell back from {self.provider} to the CPU: {listed}"

    def to_json(self) -> dict[str, Any]:
        on_cpu = [{"node": name, "operator": operator} for name, operator in self.on_cpu]
        return self._asdict() | {"on_cpu": on_cpu, "fallback": self.fallback}


def find_placement(
    runtime: Runtime, path: Path, feeds: Iterable[Values], options: LoadOptions
) -> Placement | None:
    """Return None on the CPU, and for a runtime that does not tell. Raises RunError."""
    if runtime.provider == CPU or not isinstance(runtime, Profiler):
        return None
    runs = runtime.profile(path, options, feeds)
    if not runs:
        raise RunError("its trace shows no run")
    return placement_of(runtime.provider, runs)


def placement_of(provider: str, runs: Sequence[Sequence[NodeTime]]) -> Placement:
    calls = [call for run in runs for call in run if call.operator not in _COPIES]
    taken = {(call.name, call.operator) for call in calls if call.provider != CPU}
    left = {(call.name, call.operator) for call in calls if call.provider == CPU}
    data = [(call.name, call.operator) for call in calls if call.provider == CPU and not _is_size(call)]
    on_cpu = tuple(dict.fromkeys(data))
    copies = max(sum(call.operator in _COPIES for call in run) for run in runs)
    return Placement(provider, len(taken), on_cpu, len(left) - len(on_cpu), copies)


def _is_size(call: NodeTime) -> bool:
    return call.shape is not None and len(call.shape) < 2 and sum(call.shape) <= _MOST_SIZES
