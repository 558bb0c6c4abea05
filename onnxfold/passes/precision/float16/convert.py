"""Convert a model to float16, keeping its interface and its fragile operators in float32."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from onnxfold.ir import ArrayTensor, Node, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES, converted
from onnxfold.ops.traits import SHAPE_READERS
from onnxfold.passes.precision.float16.choice import Choice, choose_precisions, float16_slots
from onnxfold.passes.precision.float16.fragile import is_layer
from onnxfold.rewrite import Context, Phase, define_pass
from onnxfold.rewrite.registry import name_of

Use = tuple[Node, int]


@dataclass(frozen=True)
class Float16Options:
    float32_ops: tuple[str, ...] = field(
        default=(), metadata={"help": "Further operators to keep in float32."}
    )
    float32_nodes: tuple[str, ...] = field(
        default=(), metadata={"help": "Nodes to keep in float32, by name."}
    )


PASS = define_pass(
    "convert-fp16",
    Phase.PRECISION,
    "Compute in float16, keeping the interface and fragile operators in float32.",
    default=False,
    options=Float16Options,
    calibrated=True,
)


@PASS.step
def convert_to_float16(context: Context) -> bool:
    """Weights and operators become float16 where their ranges allow, with one Cast at each border."""
    options, plan = context.options(Float16Options), context.plan

    def is_exempt(node: Node) -> bool:
        is_named = node.op in options.float32_ops or node.name in options.float32_nodes
        return is_named or plan.forbids(name_of(convert_to_float16), node.origin)

    context.reset_facts()  # No earlier pass may have run to infer the types.
    choice = choose_precisions(context, is_exempt)
    if not (choice.computing or any(map(is_layer, choice.storing))):
        context.note("--fp16 found no float32 operator that it could convert.")
        return False
    if not plan.ranges:
        context.warn("--fp16 could not run the model, so only its constants were checked for overflow.")
    _retype(context, choice)
    context.reset_facts()
    return True


def _retype(context: Context, choice: Choice) -> None:
    """Change the chosen nodes, with one Cast for each value that crosses the border."""
    graphs = context.model.graph.graphs()
    float16_reads: set[Use] = set()
    float16_results: set[Value] = set()
    for node in choice.computing:
        inputs, outputs = float16_slots(node)
        float16_reads.update((node, index) for index in inputs)
        float16_results.update(node.outputs[index] for index in outputs)
    for value in [value for graph in graphs for value in graph.values() if value.dtype == dtypes.FLOAT]:
        # A reader of the shape, or a Cast to another type, takes either precision.
        indifferent = [use for use in value.uses if use[0].op in ("Cast", *SHAPE_READERS)]
        wants_float16 = [use for use in value.uses if use in float16_reads and use[0].op != "Cast"]
        others = value.uses.keys() - indifferent - set(wants_float16)
        wants_float32 = [use for use in value.uses if use in others]
        if value in float16_results:
            _produce_float16(context, value, wants_float32)
        elif value.const is not None:
            _store_float16(context, value, wants_float16, wants_float32 + indifferent, choice)
        elif wants_float16:
            _redirect(wants_float16, _cast(context, value, dtypes.FLOAT16))


def _produce_float16(context: Context, value: Value, wants_float32: list[Use]) -> None:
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
    if wants_float32:
        wide = _cast(context, value, dtypes.FLOAT)
        wide.name, value.name = value.name, wide.name
        _redirect(wants_float32, wide)


def _store_float16(
    context: Context, value: Value, wants_float16: list[Use], wants_float32: list[Use], choice: Choice
) -> None:
    """Store a large constant once, in float16 if all its readers can bear that; a small one in both types."""
    tensor = value.const
    assert tensor is not None
    tolerant = all(reader in choice.storing for reader, _ in wants_float32)
    # Folding would turn a smaller one back into float32, rounded for nothing.
    widened = wants_float32 if tolerant and tensor.nbytes > 2 * SMALL_BYTES else []
    if wants_float16 and not tolerant and tensor.nbytes > SMALL_BYTES:
        _redirect(wants_float16, _cast(context, value, dtypes.FLOAT16))
    elif wants_float16 or widened:
        narrow = converted(tensor, dtypes.FLOAT16)
        stored = context.model.graph.add_constant(context.names.fresh(value.name), narrow)
        _redirect(wants_float16, stored)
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
