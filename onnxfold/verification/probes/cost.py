"""Estimate what a run costs from the graph and the feed, so that no choice of runs depends on a clock.

Shapes are not inferred, which would cost more than most runs. A tensor is taken as rows of some width:
strides change the number of rows, and layers the width. That is right within a small factor for most models.
Where a model predicts its sizes, the run itself gives those of the layers that follow.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from onnxfold.ir import Graph, Node, Tensor, Value
from onnxfold.ops.traits import RECURRENT, SHAPE_READERS
from onnxfold.runtimes import Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.probes.branches import Branch
from onnxfold.verification.probes.flow import Flow, is_layer
from onnxfold.verification.probes.taps import FED, SIZE

# Seconds on one core, in onnxruntime without its optimizer.
_NODE, _ELEMENT, _WEIGHT, _PRODUCT = 5e-6, 7e-10, 1e-9, 5e-11
_TOKEN_TYPES = ("int32", "int64")  # Each element of such an input is a row.
_REDUCED = 64  # Rows that a reduction is taken to join.


class _Extent(NamedTuple):
    input: str  # Or a measured tensor.
    rows: float = 1.0  # For each element of that input.
    width: int = 0  # 0 until a layer shows how many of the input's elements make a row.


class Cost(NamedTuple):
    seconds: float
    elements: float  # Of all tensors outside loops.


def measured_layers(flow: Flow) -> list[str]:
    """Return the tensors whose sizes a run must give. Those of a product are numbers of a plain type."""
    layers = flow.predicted & flow.layers & flow.unbounded
    return [name for name in flow.parents if name in layers]


class CostModel:
    """`feed` and its `outputs` are typical: they tell which of a node's operands is the largest."""

    def __init__(self, graph: Graph, feed: Values, outputs: Values) -> None:
        self._sizes = _sizes(feed, outputs)
        tokens = {name for name, value in feed.items() if str(getattr(value, "dtype", "")) in _TOKEN_TYPES}
        names = {value: value.name.removesuffix(FED) for value in graph.inputs if value.stored is None}
        self._data = {value: _Extent(name, width=int(name in tokens)) for value, name in names.items()}
        self._weights: dict[Value, tuple[int, ...]] = {}
        # By the branch that it is spent in, and the input for whose every element it is spent.
        self._seconds: dict[tuple[Branch | None, str | None], float] = defaultdict(float)
        self._elements: dict[str, float] = defaultdict(float)
        self._add_graph(graph, None)

    def of(self, feed: Values, outputs: Values, counts: Mapping[Branch, float]) -> Cost:
        """`counts` says how often each branch and loop body ran."""
        sizes = _sizes(feed, outputs)
        seconds = _ELEMENT * sum(getattr(value, "size", 1) for value in outputs.values()) + sum(
            seconds * (counts.get(branch, 1) if branch else 1) * sizes.get(name or "", 1)
            for (branch, name), seconds in self._seconds.items()
        )
        return Cost(seconds, sum(count * sizes.get(name, 1) for name, count in self._elements.items()))

    def _add_graph(self, graph: Graph, branch: Branch | None) -> None:
        for node in graph:
            operands = [*node.inputs, *node.captures()] if node.subgraphs else node.inputs
            data = [self._data[value] for value in operands if value in self._data]
            weights = [shape for value in node.inputs if len(shape := self._weight_shape(value)) > 1]
            self._seconds[branch, None] += _NODE
            if data and node.op not in SHAPE_READERS:
                extent = max(data, key=lambda e: self._sizes.get(e.input, 1) * e.rows * (e.width or 1))
                extent = self._add_work(node, extent, weights, branch)
                for value in (*node.outputs, *(value for body in node.subgraphs for value in body.inputs)):
                    self._data[value] = extent
            elif weights and node.op not in SHAPE_READERS:  # It transposes or dequantizes a weight.
                self._weights[node.output] = weights[0]
                self._seconds[branch, None] += _ELEMENT * math.prod(weights[0])
            for side, body in node.attributes.items() if node.subgraphs else ():
                if isinstance(body, Graph):
                    self._add_graph(body, Branch(node.name, side) if node.op in ("If", "Loop") else branch)

    def _add_work(
        self, node: Node, extent: _Extent, weights: list[tuple[int, ...]], branch: Branch | None
    ) -> _Extent:
        op, (name, rows, width) = node.operator.name, extent
        stride = math.prod(node.attr("strides") or ()) or 1 if "Conv" in op or "Pool" in op else 1
        rows *= stride if "Transpose" in op else 1 / stride
        if op.startswith(("Reduce", "Global")):
            rows /= _REDUCED
        elif op in ("Resize", "Upsample"):
            rows *= 4
        elif weights and op.startswith("Gather"):
            width = weights[0][-1]
        elif weights and is_layer(op):
            shape, size = weights[0], sum(map(math.prod, weights))
            taken, given = shape[-2:] if op.startswith("MatMul") and op != "MatMulNBits" else shape[1::-1]
            rows, width = rows if width else rows / (taken or 1), given
            if node.output.name + SIZE in self._sizes:
                if op == "ConvTranspose":
                    width, size = shape[1] * node.attr("group", 1), size // stride
                name, rows = node.output.name + SIZE, 1 / (width or 1)
            self._seconds[branch, None] += _WEIGHT * size
            is_recurrent = op in RECURRENT  # It reads its weights anew for each step.
            self._seconds[branch, name] += _PRODUCT * size * rows * (5 if is_recurrent else 1)
        self._seconds[branch, name] += _ELEMENT * rows * (width or 1)
        self._elements[name] += 0 if branch and branch.is_loop else rows * (width or 1)
        return _Extent(name, rows, width)

    def _weight_shape(self, value: Value) -> tuple[int, ...]:
        tensor = value.const or value.stored
        return tensor.shape if isinstance(tensor, Tensor) else self._weights.get(value, ())


def _sizes(feed: Values, outputs: Values) -> dict[str, int]:
    measured = {name: int(value) for name, value in outputs.items() if name.endswith(SIZE)}
    return {name: getattr(value, "size", 1) for name, value in feed.items()} | measured
