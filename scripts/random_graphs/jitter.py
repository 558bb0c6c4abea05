"""Copy a model so that each run rounds it differently, wherever another runtime or a fair rewrite could.

This restates "Rounding" in docs/architecture.md, and shares no code with the analysis that it tests:

- Any arithmetic may round differently, unless it leads to a step with no learned layer between them.
- A learned layer always may, since its results meet a step by chance alone. So may the arithmetic after it,
  once a learned bias has left no exact zero and while no activation has made new exact values.
- So may a sum, whose order is the runtime's choice, unless its terms add up exactly.
- The error of a Fourier transform goes by its largest result, even in a bin that should be zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from scripts.random_graphs.maker import LEARNED, UNGUARDED

JITTER = 2e-6

_STEPS = {
    "ArgMax", "ArgMin", "Ceil", "DynamicQuantizeLinear", "Equal", "Floor", "Greater", "GreaterOrEqual",
    "Hardmax", "Less", "LessOrEqual", "QuantizeLinear", "Round", "Sign", "TopK",
}  # fmt: skip
_LAYERS = {"Conv", "ConvTranspose", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
_SUMS = _LAYERS | {
    "AveragePool", "Einsum", "GlobalAveragePool", "LogSoftmax", "ReduceL1", "ReduceL2", "ReduceMean",
    "ReduceSum", "Softmax", "Sum",
}  # fmt: skip
_ARITHMETIC = _SUMS | {"Add", "BatchNormalization", "Div", "HardSigmoid", "Mul", "Pow", "Sub"}
_KEEPING_INEXACT = {
    "Add", "AveragePool", "BatchNormalization", "Div", "Flatten", "MaxPool", "Mul", "Neg", "ReduceMean",
    "ReduceSum", "Reshape", "Slice", "Squeeze", "Sub", "Transpose", "Unsqueeze",
}  # fmt: skip


def jittered(model: ModelProto, spares_steps: bool) -> ModelProto:
    """Without `spares_steps`, exact values move too, as they may under onnxruntime's own optimizer."""
    model = shape_inference.infer_shapes(model)
    for opset in (model.opset_import[0], *[function.opset_import[0] for function in model.functions]):
        opset.version = min(opset.version, 21)  # onnxruntime lacks RandomUniformLike from 22 on.
    graphs = list(_graphs(model.graph))
    nodes = all_nodes(model.graph)
    infos = [info for graph in graphs for info in (*graph.input, *graph.value_info, *graph.output)]
    floats = {info.name for info in infos if info.type.tensor_type.elem_type == TensorProto.FLOAT}
    floats -= {node.output[0] for node in nodes if node.op_type == "Constant"}
    spared = _before_steps(nodes) - _inexact(nodes) if spares_steps else set()
    writer = _Writer()
    for graph in reversed(graphs):  # Bodies first, since a node is copied with them.
        for node in graph.node:
            is_free = _is_learned(node) or (node.op_type in _ARITHMETIC and spared.isdisjoint(node.output))
            for index, name in enumerate(node.input):
                if (name in floats and is_free) or (name.startswith(LEARNED) and _is_learned(node)):
                    node.input[index] = writer.moved(name)
                elif name in floats and node.op_type in _SUMS:
                    node.input[index] = writer.moved_unless_short(name)
            writer.nodes.append(NodeProto.FromString(node.SerializeToString()))
            if node.op_type in ("DFT", "STFT") and spared.isdisjoint(node.output):
                writer.blur_last()
        del graph.node[:]
        graph.node.extend(writer.nodes)
        writer.nodes.clear()
    return model


def all_nodes(graph: GraphProto) -> list[NodeProto]:
    return [node for inner in _graphs(graph) for node in inner.node]


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from _graphs(body)


def _bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _is_learned(node: NodeProto) -> bool:
    return node.op_type in (*_LAYERS, "Gather") and any(name.startswith(LEARNED) for name in node.input[:2])


def _is_step(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return node.attribute[0].i not in (TensorProto.FLOAT, TensorProto.DOUBLE)
    return node.op_type in _STEPS or node.doc_string == UNGUARDED


def _before_steps(nodes: list[NodeProto]) -> set[str]:
    """Return the values that lead to a step, other than through a learned layer or a shape."""
    sources: dict[str, list[str]] = {}
    for node in nodes:
        if not _is_learned(node) and node.op_type not in ("Shape", "Size"):
            bodies = _bodies(node)
            inputs = [*node.input, *[info.name for body in bodies for info in body.output]]
            outputs = [*node.output, *[info.name for body in bodies for info in body.input]]
            sources |= dict.fromkeys(outputs, inputs)
    found: set[str] = set()
    waiting = [name for node in nodes if _is_step(node) for name in node.input]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += sources.get(name, [])
    return found


def _inexact(nodes: list[NodeProto]) -> set[str]:
    """Return the values behind a learned layer and a learned bias."""
    layered: set[str] = set()
    biased: set[str] = set()
    for node in nodes:
        if _is_learned(node) or (node.op_type in _KEEPING_INEXACT and not layered.isdisjoint(node.input)):
            layered.update(node.output)
            shifts = node.input if node.op_type == "Add" else node.input[2:]
            if any(name.startswith(LEARNED) for name in shifts) or not biased.isdisjoint(node.input):
                biased.update(node.output)
    return biased


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self._numbers = count()

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"jitter{next(self._numbers)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def _const(self, number: float) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(number, np.float32)))

    def moved(self, name: str) -> str:
        seed = float(next(self._numbers) * 7919)
        factors = self._add("RandomUniformLike", name, low=1 - JITTER, high=1 + JITTER, seed=seed)
        return self._add("Mul", name, factors)

    def blur_last(self) -> None:
        """Move each result of the last node by a few roundings of the largest."""
        node, exact = self.nodes[-1], f"jitter{next(self._numbers)}"
        name, node.output[0] = node.output[0], exact
        largest = self._add("ReduceMax", self._add("Abs", exact), keepdims=0)
        seed = float(next(self._numbers) * 7919)
        shifts = self._add(
            "Mul", largest, self._add("RandomUniformLike", exact, low=-JITTER, high=JITTER, seed=seed)
        )
        self.nodes.append(helper.make_node("Add", [exact, shifts], [name]))

    def moved_unless_short(self, name: str) -> str:
        """Multiples of 1/16 up to 1024 stay, since their sums are exact."""
        sixteenths = self._add("Mul", self._add("Abs", name), self._const(16))
        nearest = self._add("Floor", self._add("Min", sixteenths, self._const(2**14)))
        return self._add("Where", self._add("Less", nearest, sixteenths), self.moved(name), name)
