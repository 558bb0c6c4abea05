"""Build a graph step by step, tracking just enough of each tensor's shape to keep it valid."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from onnx import FunctionProto, NodeProto, TensorProto, helper, numpy_helper

T = TypeVar("T")
Dim = int | str  # A name stands for a size that is known only at run time.
END = 2**63 - 1
LEARNED = "weight"  # Starts the name of a constant that stands for trained weights.
UNGUARDED = "unguarded"  # The doc string of a node whose input may lie at the edge of its domain.
MAX_NESTING = 4  # Motifs grow motifs inside them, which would not always end.


@dataclass(frozen=True)
class Tensor:
    """A float32 value of the graph."""

    name: str
    shape: tuple[Dim, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> int:
        """Return a fixed dim, giving up on the motif if it is dynamic or missing."""
        need(-self.rank <= axis < self.rank)
        dim = self.shape[axis]
        if isinstance(dim, str):
            raise UnfitError
        return dim

    def resized(self, axis: int, dim: Dim) -> tuple[Dim, ...]:
        axis %= self.rank
        return (*self.shape[:axis], dim, *self.shape[axis + 1 :])


class UnfitError(Exception):
    """The motif does not apply to this tensor or opset."""


def need(condition: object) -> None:
    if not condition:
        raise UnfitError


Motif = Callable[["Maker", Tensor], Tensor]
MOTIFS: list[Motif] = []


def motif(weight: int = 1) -> Callable[[Motif], Motif]:
    """Register a function that continues the graph from a tensor."""

    def register(function: Motif) -> Motif:
        MOTIFS.extend([function] * weight)
        return function

    return register


class Maker:
    """Operands are tensors, names of other values, or lists of integers, which become int64 constants."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.pick([9, 10, 11, 12, 13, 13, 14, 15, 17, 17, 18, 18, 20, 21, 23, 23])
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self.functions: list[FunctionProto] = []  # Of the domain "local".
        self.tensors: list[Tensor] = []  # Those in scope, which later motifs may read again.
        self.shapes: list[tuple[Dim, ...]] = []  # Of all tensors, in scope or not.
        self.depth = 0
        self.allows_empty = True  # Whether the spec defines the graph on an empty batch.
        self.allows_long = True  # False where a dynamic dim counts the trips of a Loop.
        self._names = self._nesting = 0

    def pick(self, choices: Sequence[T]) -> T:
        need(choices)
        return self.random.choice(choices)

    def chance(self, probability: float = 0.5) -> bool:
        return self.random.random() < probability

    def axis(self, x: Tensor) -> int:
        return self.pick(range(x.rank))

    def spelt(self, axis: int, rank: int) -> int:
        """Return the axis, at times counted from the end."""
        return axis - rank if self.opset >= 11 and self.chance(0.3) else axis

    def fresh(self, stem: str = "v") -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def const(self, values: Any, dtype: DTypeLike = np.float32, stem: str = "c") -> str:
        name = self.fresh(stem)
        tensor = numpy_helper.from_array(np.array(values, dtype), name)
        if self.chance(0.25):
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            self.weights.append(tensor)
        return name

    def weight(self, *shape: int, scale: float = 0.5) -> str:
        return self.const(self.numbers.standard_normal(shape) * scale, stem=LEARNED)

    def raw(
        self, op: str, *inputs: Tensor | str | Sequence[int], outputs: int = 1, **attributes: Any
    ) -> list[str]:
        names = [
            item.name
            if isinstance(item, Tensor)
            else item
            if isinstance(item, str)
            else self.const(item, np.int64)
            for item in inputs
        ]
        results = [self.fresh() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, **attributes))
        return results

    def value(self, op: str, *inputs: Tensor | str | Sequence[int], **attributes: Any) -> str:
        """Add a node whose result is not a float32 tensor for others to pick up."""
        return self.raw(op, *inputs, **attributes)[0]

    def op(
        self,
        op: str,
        *inputs: Tensor | str | Sequence[int],
        shape: Sequence[Dim] | None = None,
        **attributes: Any,
    ) -> Tensor:
        """Add a node with a float32 result, shaped like its first tensor operand by default."""
        if shape is None:
            shape = next(item.shape for item in inputs if isinstance(item, Tensor))
        return self.track(self.value(op, *inputs, **attributes), shape)

    def track(self, name: str, shape: Sequence[Dim]) -> Tensor:
        self.tensors.append(Tensor(name, tuple(shape)))
        self.shapes.append(tuple(shape))
        return self.tensors[-1]

    def either_order(self, op: str, a: Tensor, b: Tensor | str) -> Tensor:
        return self.op(op, *((a, b) if self.chance() else (b, a)), shape=a.shape)

    def with_axes(self, op: str, x: Tensor | str, axes: Sequence[int], **attributes: Any) -> str:
        moved_in = 13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18
        if self.opset < moved_in:
            return self.value(op, x, axes=list(axes), **attributes)
        return self.value(op, x, axes, **attributes)

    def slice(self, x: Tensor | str, axis: int, start: int, end: int, step: int = 1) -> str:
        if self.opset < 10:
            need(step == 1)
            return self.value("Slice", x, axes=[axis], starts=[start], ends=[end])
        return self.value(
            "Slice", x, [start], [end], [axis], *([[step]] if step != 1 or self.chance() else [])
        )

    def clip(self, x: Tensor, low: float | None, high: float | None) -> Tensor:
        if self.opset < 11:
            return self.op("Clip", x, min=low, max=high)
        return self.op("Clip", x, *["" if bound is None else self.const(bound) for bound in (low, high)])

    def dim(self, x: Tensor, axis: int) -> str:
        """Return a one-element int64 tensor that holds a dim, in one of the exporters' spellings."""
        if self.opset >= 15 and self.chance(0.3):
            return self.value("Shape", x, start=axis, end=axis + 1)
        shape = self.value("Shape", x)
        if self.chance(0.3):
            return self.slice(shape, 0, axis, axis + 1)
        return self.with_axes("Unsqueeze", self.value("Gather", shape, self.const(axis, np.int64)), [0])

    def shape_of(self, dims: Sequence[Dim]) -> str:
        """Compute a shape from fixed sizes and from the dims of tensors in scope."""
        parts = []
        for dim in dims:
            holders = [(t, t.shape.index(dim)) for t in self.tensors if dim in t.shape]
            if isinstance(dim, int) and not (holders and self.chance(0.2)):
                parts.append(self.const([dim], np.int64))
            else:
                parts.append(self.dim(*self.pick(holders)))
        need(parts)
        return self.value("Concat", *parts, axis=0)

    def similar(self, x: Tensor) -> Tensor:
        """Return some tensor in scope with the same shape, perhaps `x` itself."""
        return self.pick([t for t in self.tensors if t.shape == x.shape] or [x])

    def grow(self, x: Tensor, same_shape: bool = False, motifs: Sequence[Motif] = MOTIFS) -> Tensor:
        """Apply one motif that fits."""
        for _ in range(30 if self._nesting < MAX_NESTING else 0):
            self._nesting += 1
            marks = len(self.nodes), len(self.weights), len(self.tensors), len(self.shapes)
            allowed = self.allows_empty, self.allows_long
            try:
                y = self.pick(motifs)(self, x)
                need(y.rank <= 6 and np.prod([dim if isinstance(dim, int) else 4 for dim in y.shape]) <= 8192)
                need(not same_shape or y.shape == x.shape)
                return y
            except UnfitError:
                del self.nodes[marks[0] :], self.weights[marks[1] :], self.tensors[marks[2] :]
                del self.shapes[marks[3] :]
                self.allows_empty, self.allows_long = allowed
            finally:
                self._nesting -= 1
        return self.op("Tanh", x)

    @contextmanager
    def body(self) -> Iterator[list[NodeProto]]:
        """Collect the nodes of a subgraph, whose tensors go out of scope afterwards."""
        outer, in_scope = self.nodes, len(self.tensors)
        self.nodes, self.depth = [], self.depth + 1
        try:
            yield self.nodes
        finally:
            self.nodes, self.depth = outer, self.depth - 1
            del self.tensors[in_scope:]
