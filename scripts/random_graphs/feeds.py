"""Inputs for a random graph: noise at several sizes, and the values and sizes that noise never meets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, numpy_helper

from scripts.random_graphs.maker import Maker, Tensor

Feed = dict[str, Any]
Sizes = dict[str, int]

SIZES = [{"N": 2, "T": 5, "S": 7}, {"N": 1, "T": 3, "S": 1}, {"N": 3, "T": 1, "S": 4}]
EMPTY = {"N": 0, "T": 4, "S": 3}
WIDE = {"N": 4, "T": 8, "S": 4}  # Powers of two keep the means of whole numbers exact.
LONG_LENGTHS = (2053, 515, 67)
LONG_ELEMENTS = 2**14


def make_feeds(make: Maker, inputs: Sequence[Tensor], graph: GraphProto) -> dict[str, Feed]:
    """Return the feeds by what is special about each."""
    numbers, bounds = make.numbers, implied_bounds(graph)
    values: dict[str, Callable[[list[int]], Any]] = {
        "noise": numbers.standard_normal,
        "whole numbers": lambda dims: numbers.integers(*make.pick([(0, 256), (-8, 9)]), dims),
        "ties": lambda dims: numbers.choice([-1, 1], dims),
        "flat values": lambda dims: np.full(dims, make.pick([0, 1, 3, 1024])),
        "an offset": lambda dims: 1000 + numbers.standard_normal(dims),
        "bounds": lambda dims: numbers.choice(bounds, dims),
    }
    plan = {f"noise {index}": ("noise", sizes) for index, sizes in enumerate(SIZES)}
    plan |= {kind: (kind, WIDE) for kind in values if kind != "noise"}
    if make.allows_empty:
        plan["an empty batch"] = "noise", EMPTY
    if (sizes := _long_sizes(make, inputs[0])) is not None:
        plan["a long axis"] = make.pick(["noise", "whole numbers", "flat values"]), sizes
    feeds = {}
    for index, (name, (kind, sizes)) in enumerate(plan.items()):
        dims = [sizes[dim] if isinstance(dim, str) else dim for dim in inputs[0].shape]
        feeds[name] = {x.name: np.asarray(values[kind](dims), np.float32) for x in inputs}
        feeds[name]["flag"] = np.array(index % 2 == 0 if kind == "noise" else make.chance())
    if len(inputs) > 1 and inputs[0].shape[0] == "N":
        first, name = feeds["noise 0"], make.pick(inputs).name
        feeds["unequal dims of one name"] = {**first, name: first[name][:1]}
    return feeds


def _long_sizes(make: Maker, x: Tensor) -> Sizes | None:
    """Lengthen one axis as far as is cheap, unless a tensor or the trips of a Loop may hold it twice."""
    names = [dim for dim in x.shape if isinstance(dim, str)]
    if not names or not make.allows_long:
        return None
    long, short = names[-1], dict.fromkeys(names[:-1], 1)
    per_step = 1
    for shape in make.shapes:
        if sum(isinstance(dim, str) and dim not in short for dim in shape) > 1:
            return None
        per_step = max(per_step, math.prod(dim for dim in shape if isinstance(dim, int)))
    length = next((length for length in LONG_LENGTHS if length * per_step <= LONG_ELEMENTS), None)
    return None if length is None else {**short, long: length}


def implied_bounds(graph: GraphProto) -> list[float]:
    """Return the inputs that bring a node to one of its constants, to 0 or to ±1, and one beyond each end."""
    bounds = {bound for bound in _worked_back(graph) if abs(bound) < 1e4}
    return sorted({*bounds, min(bounds, default=0) - 1, max(bounds, default=0) + 1})


def _worked_back(graph: GraphProto) -> Iterator[float]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    lines = {info.name: (1.0, 0.0) for info in graph.input}  # Values that are `scale * input + shift`.
    for node in graph.node:
        source = next((name for name in node.input if name in lines), None)
        if source is None:
            continue
        scale, shift = lines[source]
        arrays = [numpy_helper.to_array(tensors[name]) for name in node.input if name in tensors]
        constants = [float(array.flat[0]) for array in arrays if array.size and array.dtype.kind == "f"]
        constants += [attribute.f for attribute in node.attribute if attribute.name in ("min", "max")]
        number, is_first = constants[0] if constants else 0, node.input[0] == source
        if node.op_type == "Add":
            shift += number
        elif node.op_type == "Sub":
            scale, shift = (scale, shift - number) if is_first else (-scale, number - shift)
        elif node.op_type in ("Mul", "Div") and number:
            factor = number if node.op_type == "Mul" else 1 / number
            scale, shift = scale * factor, shift * factor
        else:
            yield from ((point - shift) / scale for point in (*constants, -1, 0, 1))
        lines[node.output[0]] = scale, shift
