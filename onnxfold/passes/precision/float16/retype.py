"""Change the chosen nodes to float16, with one Cast for each value that crosses the border."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import ArrayTensor, Node, Value, derive, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.passes.precision.float16.choice import Choice, half_slots
from onnxfold.passes.precision.float16.fragile import SHAPE_READERS
from onnxfold.rewrite import Context

Use = tuple[Node, int]


def retype(context: Context, choice: Choice) -> None:
    graphs = context.model.graph.graphs()
    half_reads: set[Use] = set()
    half_results: set[Value] = set()
    for node in choice.half:
        inputs, outputs = half_slots(node)
        half_reads.update((node, index) for index in inputs)
        half_results.update(node.outputs[index] for index in outputs)
    for value in [value for graph in graphs for value in graph.values() if value.dtype == dtypes.FLOAT]:
        # A reader of the shape, or a Cast to another type, takes either precision.
        indifferent = [use for use in value.uses if use[0].op in ("Cast", *SHAPE_READERS)]
        wants_half = [use for use in value.uses if use in half_reads and use[0].op != "Cast"]
        others = value.uses.keys() - indifferent - set(wants_half)
        wants_full = [use for use in value.uses if use in others]
        if value in half_results:
            _produce_half(context, value, wants_full)
        elif value.const is not None:
            _store_half(context, value, wants_half, wants_full + indifferent, choice)
        elif wants_half:
            _redirect(wants_half, _cast(context, value, dtypes.FLOAT16))


def _produce_half(context: Context, value: Value, wants_full: list[Use]) -> None:
    node = value.producer
    assert node is not None
    if node.op == "Cast":
        node.set_attribute("to", dtypes.FLOAT16)
    elif node.op == "ConstantOfShape":
        fill = node.attr("value")
        node.set_attribute(
            "value", ArrayTensor((np.zeros(1) if fill is None else fill.numpy()).astype(np.float16))
        )
    value.declared = None
    if wants_full:
        full = _cast(context, value, dtypes.FLOAT)
        full.name, value.name = value.name, full.name
        _redirect(wants_full, full)


def _store_half(
    context: Context, value: Value, wants_half: list[Use], wants_full: list[Use], choice: Choice
) -> None:
    """Store a large constant once, in float16 if all its readers can bear that; a small one in both types."""
    tensor = value.const
    assert tensor is not None
    tolerant = all(reader in choice.half_weights for reader, _ in wants_full)
    # Folding would turn a smaller one back into float32, rounded for nothing.
    widened = wants_full if tolerant and tensor.nbytes > 2 * SMALL_BYTES else []
    if wants_half and not tolerant and tensor.nbytes > SMALL_BYTES:
        _redirect(wants_half, _cast(context, value, dtypes.FLOAT16))
    elif wants_half or widened:
        halved = derive(dtypes.FLOAT16, tensor.shape, lambda array: array, tensor)
        stored = context.model.graph.add_constant(context.names.fresh(value.name), halved)
        _redirect(wants_half, stored)
        if widened:
            _redirect(widened, _cast(context, stored, dtypes.FLOAT))


def _cast(context: Context, value: Value, dtype: int) -> Value:
    graph = value.graph
    node = Node(context.model.operator("Cast"), graph, [value], overrides={"to": dtype})
    node.origin = value.producer.origin if value.producer else -1
    result = node.add_output(context.names.fresh(value.name))
    graph.insert_before(value.producer.next if value.producer else graph.sink.next, node)
    return result


def _redirect(uses: list[Use], value: Value) -> None:
    for reader, index in uses:
        reader.set_input(index, value)
