"""Find the values that lead to a length, an index or another discrete step.

There a small error does nothing on most samples and anything on the rest, so no sample can vouch for it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Set
from functools import cache

from onnx import NodeProto

from onnxfold.ir import Graph, Model, Node, Value, dtypes
from onnxfold.ir.model import FunctionKey, function_key, walk_protos
from onnxfold.ops.traits import BLIND, COMPARISONS, DECIDING, ML, QUANTIZE, ROUNDING, named

_STEPS = (
    DECIDING
    | ROUNDING
    | named("Bernoulli Mod Multinomial OneHot Range")
    | named("Binarizer TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", ML)
)
# Their later inputs are places or sizes, which get rounded.
_SAMPLERS = named("GridSample MaxRoiPool Resize Upsample")
# Their integers stand for floats, or say only whether a value is a number.
_NO_STEPS = BLIND | QUANTIZE | {"DynamicQuantizeLinear", "IsInf"}
_SMALL_JUMP = 1e-3  # As that of a guard which puts an epsilon in the place of zero.
_LONGEST_FORMULA = 6  # Nodes in the curved side of an activation.


def precise_values(model: Model, held: Collection[str] = ()) -> set[Value]:
    """Return all that feeds a discrete step. If outputs are named, only the steps before those count."""
    main = model.graph
    ends = outputs_named(main, held) if held else main.outputs
    nodes = {value.producer for value in _upstream(ends, stops=()) if value.producer is not None}
    calls = _stepping_calls(model, nodes)
    return feeding(value for node in nodes for value in _stepped_inputs(node, node in calls))


def feeding(ends: Iterable[Value], without: Set[Value] = frozenset()) -> set[Value]:
    """Return these values and all that their numbers are computed from, on paths that avoid some values."""
    return _upstream(ends, stops=BLIND, without=without)


def outputs_named(main: Graph, names: Collection[str]) -> list[Value]:
    return [value for value, info in zip(main.outputs, main.output_infos, strict=True) if info.name in names]


def _stepping_calls(model: Model, nodes: Iterable[Node]) -> set[Node]:
    """Return the calls of local functions that may hold a step. Their bodies have no types to tell more."""

    @cache
    def may_step(key: FunctionKey) -> bool:
        if key not in model.functions:
            return named(key[1], key[0]) <= _STEPS | _SAMPLERS
        return any(map(is_suspect, walk_protos(model.functions[key].node)))

    def is_suspect(node: NodeProto) -> bool:
        truncates = any(each.name == "to" and each.i not in dtypes.FLOATS for each in node.attribute)
        return truncates or may_step(function_key(node))

    return {
        node
        for node in nodes
        if (function := model.function_of(node)) and any(map(is_suspect, walk_protos(function.node)))
    }


def _stepped_inputs(node: Node, calls_step: bool) -> list[Value]:
    if node.subgraphs or node.op in _NO_STEPS or _is_smooth_choice(node):
        return []
    if node.op in _SAMPLERS and (node.op != "GridSample" or node.attr("mode") == "nearest"):
        return node.inputs[1:]
    result = node.outputs[0]
    is_whole = result.container is None and result.dtype and result.dtype not in dtypes.FLOATS
    is_step = node.op in _STEPS or calls_step or (is_whole and "QLinear" not in node.op)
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
        reader.op == "Where"
        and index == 0
        and not compared.isdisjoint(reader.inputs[1:])
        and (node.op == "Equal" or _sides_meet(reader, compared, numbers[0]))
        for reader, index in node.output.uses
    )


def _sides_meet(where: Node, compared: set[Value], threshold: float) -> bool:
    """Tell an Elu or a Clip from a cut-off such as `Where(score > 0.5, score, 0)`."""
    return all(
        abs(side.scalar - threshold) <= _SMALL_JUMP
        if side.scalar is not None
        else not compared.isdisjoint(_upstream([side], stops=BLIND, depth=_LONGEST_FORMULA))
        for side in where.inputs[1:]
    )


def _upstream(
    ends: Iterable[Value], stops: Collection[str], depth: float = math.inf, without: Set[Value] = frozenset()
) -> set[Value]:
    """Return these values and all that they are computed from, stopping at these operators."""
    found = set(ends)
    newest = set(found)
    while newest and depth > 0:
        newest = {source for value in newest for source in _sources(value, stops)} - found - without
        found |= newest
        depth -= 1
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
