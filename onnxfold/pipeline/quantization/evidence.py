"""Find the layers whose error no sample shows, which is not to say that they have none."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnxfold.ir import Graph, Node, Value, dtypes
from onnxfold.ops.traits import FLOAT_PRODUCTS
from onnxfold.passes.precision.quantize.discrete import feeding, outputs_named
from onnxfold.passes.precision.quantize.layers import Layer, Read, is_of_constants
from onnxfold.pipeline.quantization.gauge import Gauge
from onnxfold.pipeline.quantization.observation import Observation


def watched(main: Graph) -> list[Value]:
    """Return the tensors that pass no error on if they are always zero or empty."""
    values = [*main.inputs, *(value for node in main.all_nodes() for value in node.outputs)]
    floats = [value for value in values if value.dtype == dtypes.FLOAT and value.container is None]
    return [value for value in floats if value.uses and not is_of_constants(value)]


def conditions(main: Graph) -> list[Value]:
    """Return those of the Wheres that choose something computed."""
    choices = (node.inputs for node in main.all_nodes() if node.op == "Where")
    return [condition for condition, *sides in choices if not all(map(is_of_constants, sides))]


def _is_passed_over(value: Value, seen: Observation) -> bool:
    """Tell whether only Wheres read the value, and no sample made one of them take it."""
    return all(
        node.op == "Where" and (at == 1) not in seen.outcomes.get(node.inputs[0].name, {at == 1})
        for node, at in value.uses
    )


def unproven(main: Graph, layers: Mapping[str, Layer], seen: Observation, gauge: Gauge) -> set[str]:
    idle = {
        value
        for value in watched(main)
        if not seen.is_live.get(value.name, True) or _is_passed_over(value, seen)
    }
    telling = outputs_named(main, gauge.limits.keys() & gauge.outputs_with_error())
    hidden = feeding(outputs_named(main, gauge.limits)) - feeding(telling, without=idle)

    def is_starved(reads: list[Read]) -> bool:
        """One of several readers may get zeros on any input, as from a first state."""
        zeros = [factor for read in reads if (factor := _other_factor(read)) in idle]
        return len(zeros) == len(reads) or not feeding(zeros).isdisjoint(main.inputs)

    return {
        name
        for name, layer in layers.items()
        if layer.value in hidden
        or is_starved(layer.reads())
        or not all(_is_reached(read.node, seen.reached) for read in layer.reads())
    }


def _other_factor(read: Read) -> Value:
    """Return what the weight is multiplied with, or else the reader's result."""
    node = read.node
    return node.inputs[0] if node.op in FLOAT_PRODUCTS and read.position else node.outputs[0]


def _is_reached(node: Node, reached: Collection[str]) -> bool:
    """Tell whether some sample takes the node's branch."""
    while (owner := node.graph.owner) is not None and owner.op != "If":
        node = owner
    return any(value.name in reached for value in node.outputs if value.name)
