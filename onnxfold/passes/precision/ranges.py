"""What calibration measures: the largest magnitude of each tensor, inside Loop and Scan bodies too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper

from onnxfold.ir import ArrayTensor, Graph, Model, Node, Value, dtypes


def _range_name(value: Value) -> str:
    """Name the main graph's tensor that holds the magnitudes of a value inside a Loop or Scan."""
    return value.name + " (range)"


def magnitudes(model: Model, ranges: Mapping[str, float]) -> dict[Value, float]:
    """Return the largest magnitude of each value that a run reached."""
    main = model.graph
    names = {value: info.name for value, info in zip(main.outputs, main.output_infos, strict=True)}
    return {
        value: ranges[name]
        for graph in main.graphs()
        for value in graph.values()
        for name in (value.name, _range_name(value), names.get(value, ""))
        if name in ranges
    }


def expose_loop_ranges(model: Model) -> None:
    """Give each body one more scan output for each of its floats, with the largest magnitude of a step.

    It is for a rewritten copy, whose types are known. A branch inside a loop stays unseen.
    """
    if model.opset >= 9:  # For Where.
        for graph in model.graph.graphs():
            if _is_outside_loops(graph):
                for node in graph:
                    _expose(model, node)


def _is_outside_loops(graph: Graph) -> bool:
    return graph.owner is None or (graph.owner.op == "If" and _is_outside_loops(graph.owner.graph))


def _expose(model: Model, loop: Node) -> list[tuple[Value, Value]]:
    """Return each float inside the loop, with the new output of the loop that reports on it."""
    if loop.op not in ("Loop", "Scan"):
        return []
    (body,) = loop.subgraphs
    if len(loop.outputs) != len(body.outputs) - (loop.op == "Loop"):
        return []
    pairs = [(v, v) for v in body.values() if v.dtype == dtypes.FLOAT and not (v.const or v.container)]
    pairs += [pair for node in body for pair in _expose(model, node)]
    peaks = [_peak(model, body, carrier) for _, carrier in pairs]
    infos = [helper.make_tensor_value_info(peak.name, dtypes.FLOAT, []) for peak in peaks]
    body.set_outputs([*body.outputs, *peaks], [*body.output_infos, *infos])
    for name in ("scan_output_axes", "scan_output_directions"):
        if loop.attr(name):
            loop.set_attribute(name, (*loop.attr(name), *[0] * len(peaks)))
    # An inner loop's output needs another name than the outer loop's for the same value.
    is_inner = not _is_outside_loops(loop.graph)
    return [
        (value, loop.add_output(f"{carrier.name} steps" if is_inner else _range_name(value)))
        for value, carrier in pairs
    ]


def _peak(model: Model, body: Graph, value: Value) -> Value:
    def add(op: str, *inputs: Value, **attributes: Any) -> Value:
        node = Node(model.operator(op), body, list(inputs), overrides=attributes or None)
        body.append(node)
        return node.add_output(f"{value.name} ({op} {body.node_count})")

    zero, infinity = (add("Constant", value=ArrayTensor(np.array(end, np.float32))) for end in (0, np.inf))
    size = add("Abs", value)
    return add("ReduceMax", add("Where", add("Less", size, infinity), size, zero), keepdims=0)
