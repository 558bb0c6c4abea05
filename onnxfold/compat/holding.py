"""Keep parts of a model that nothing needs, by making them part of its interface for one run."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from onnx import GraphProto, ModelProto, helper

from onnxfold.ir.model import walk_protos


class Held:
    """Changes the model on creation. `release` takes the changes out of the optimized model."""

    def __init__(self, model: ModelProto, *, dead_ends: bool, unused_weights: bool, weights: bool) -> None:
        graph = model.graph
        read = _names_read(graph)
        self._outputs = {
            name
            for node in graph.node
            if dead_ends and read.isdisjoint(node.output)
            for name in node.output
            if name
        }
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in sorted(self._outputs))
        held = [t for t in graph.initializer if weights or (unused_weights and t.name not in read)]
        fed = {info.name for info in graph.input}
        self._inputs = {tensor.name for tensor in held} - fed
        graph.input.extend(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in held
            if tensor.name in self._inputs
        )
        if held:
            model.ir_version = max(
                model.ir_version, 4
            )  # Before that, such inputs are constants all the same.

    def release(self, model: ModelProto) -> None:
        remove_named(model.graph.output, self._outputs)
        remove_named(model.graph.input, self._inputs)


def _names_read(graph: GraphProto) -> set[str]:
    nodes = list(walk_protos(graph.node))
    bodies = [graph, *(body for n in nodes for each in n.attribute for body in (each.g, *each.graphs))]
    names = {name for node in nodes for name in node.input} | {o.name for body in bodies for o in body.output}
    return names - {""}


def remove_named(items: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(items))):
        if items[index].name in names:
            del items[index]
