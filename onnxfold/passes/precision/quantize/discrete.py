"""Find the values that lead to a length, an index or another discrete step.

There a small error does nothing on most samples and anything on the rest, so no sample can vouch for it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator

from onnxfold.ir import Graph, Node, Value, dtypes
from onnxfold.ops.traits import BLIND, COMPARISONS, DECIDING, ML, QUANTIZE, ROUNDING, named

_STEPS = (
    DECIDING
    | ROUNDING
    | named("Bernoulli Mod Multinomial OneHot Range")
    | named("Binarizer TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", ML)
)
# Their integers stand for floats, or say only whether a value is a number.
_NO_STEPS = BLIND | QUANTIZE | {"DynamicQuantizeLinear", "IsInf"}


def precise_values(main: Graph, held: Collection[str] = ()) -> set[Value]:
    """Return all that feeds a discrete step. If outputs are named, only the steps before those count."""
    named_outputs = zip(main.outputs, main.output_infos, strict=True)
    ends = [value for value, info in named_outputs if not held or info.name in held]
    nodes = {value.producer for value in _upstream(ends, stops=()) if value.producer is not None}
    return _upstream((value for node in nodes for value in _stepped_inputs(node)), stops=BLIND)


def _stepped_inputs(node: Node) -> list[Value]:
    if node.subgraphs or node.op in _NO_STEPS or _is_smooth_choice(node):
        return []
    if node.op in ("Resize", "Upsample"):
        return node.inputs[1:]
    result = node.outputs[0]
    is_whole = result.container is None and result.dtype and result.dtype not in dtypes.FLOATS
    is_step = node.op in _STEPS or (is_whole and "QLinear" not in node.op)
    is_step = is_step or (node.op == "MaxPool" and node.used_output(1) is not None)
    return [v for v in node.inputs if is_step and (v.dtype in dtypes.FLOATS or not v.dtype)]


def _is_smooth_choice(node: Node) -> bool:
    """A test for a mask's infinity, or the threshold of an activation that is spelt with Where."""
    if node.op not in COMPARISONS:
        return False
    numbers = [value.scalar for value in node.inputs if value.scalar is not None]
    if any(isinstance(number, float) and math.isinf(number) for number in numbers):
        return True
    compared = {value for value in node.inputs if value.const is None}
    return bool(numbers) and all(
        reader.op == "Where" and index == 0 and not compared.isdisjoint(reader.inputs[1:])
        for reader, index in node.output.uses
    )


def _upstream(ends: Iterable[Value], stops: Collection[str]) -> set[Value]:
    """Return these values and all that they are computed from, stopping at these operators."""
    found = set(ends)
    pending = list(found)
    while pending:
        for source in _sources(pending.pop(), stops):
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def _sources(value: Value, stops: Collection[str]) -> Iterator[Value]:
    node = value.producer
    if node is not None and node.op == "If":
        yield node.inputs[0]
        at = node.outputs.index(value)
        yield from (result for body in node.subgraphs for result in body.outputs[at : at + 1])
    elif node is not None and node.op not in stops:
        yield from node.inputs
        yield from (result for body in node.subgraphs for result in body.outputs)
    elif node is None and value.graph.owner is not None and value in value.graph.inputs:
        yield from value.graph.owner.inputs
        yield from value.graph.outputs
