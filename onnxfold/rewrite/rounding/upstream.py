"""Facts that follow from the nodes before a value."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from onnxfold.ir import Node, Value
from onnxfold.ops.traits import COPYING, EXTREMES

T = TypeVar("T")

# Each element of the first output is an element of the first input.
SELECTING = COPYING | EXTREMES | {"Dropout"}


class Upstream(ABC, Generic[T]):
    """Finds a fact on demand, once for each value and without recursion.

    A rewrite keeps what a value holds, and so what was found about it.
    """

    def __init__(self) -> None:
        self._found: dict[Value, T] = {}

    @abstractmethod
    def _sources(self, node: Node) -> Iterable[Value]:
        """Return the values that `_derive` asks about."""

    @abstractmethod
    def _derive(self, value: Value) -> T: ...

    def of(self, value: Value) -> T:
        found, waiting = self._found, [value]
        while value not in found:
            current = waiting.pop()
            if current in found:
                continue
            sources = self._sources(current.producer) if current.producer else ()
            if missing := [source for source in sources if source not in found]:
                waiting += [current, *missing]
            else:
                found[current] = self._derive(current)
        return found[value]


def is_deviation(value: Value) -> bool:
    """Tell whether the value is `sqrt(mean(...) + epsilon)`, as a spelt-out normalization divides by."""
    root = value.producer
    total = root.inputs[0].producer if root is not None and root.op == "Sqrt" else None
    if total is None or total.op != "Add" or all(term.scalar is None for term in total.inputs):
        return False
    return any(v.producer and v.producer.op in ("ReduceMean", "ReduceSumSquare") for v in total.inputs)
