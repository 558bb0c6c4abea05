"""Choose the nodes that compute in float16, and those that only have their weights stored in it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.operators import Operator
from onnxfold.ops.traits import MOVING, SHAPE_READERS
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.precision.float16 import fragile
from onnxfold.passes.precision.float16.fragile import FRAGILE, is_layer, is_weight
from onnxfold.passes.precision.ranges import magnitudes
from onnxfold.rewrite import Context
from onnxfold.tuples import NamedTuple


class Choice(NamedTuple):
    computing: set[Node]
    storing: set[Node]  # They compute in float32, for the range of their data and not for precision.


@cache
def _slot_types(op: Operator) -> tuple[list[str | None], list[str | None]]:
    """Return, for each formal input and output, its type variable if that may be float16."""
    assert op.schema is not None
    inputs, outputs = (
        [
            formal.type_str if {"tensor(float16)", "tensor(float)"} <= set(formal.types) else None
            for formal in formals
        ]
        for formals in (op.schema.inputs, op.schema.outputs)
    )
    # Statistics and coordinates have a type variable of their own, which an attribute or a runtime fixes.
    if op.name in ("LayerNormalization", "Resize"):
        inputs, outputs = (
            [kind if kind == inputs[0] else None for kind in kinds] for kinds in (inputs, outputs)
        )
    return inputs, outputs


def float16_slots(node: Node) -> tuple[list[int], list[int]]:
    """Return the positions of the float32 inputs and outputs that become float16 with the node."""
    inputs, outputs = (
        [i for i, value in enumerate(values) if value.dtype == dtypes.FLOAT and kinds[min(i, len(kinds) - 1)]]
        for values, kinds in zip((node.inputs, node.outputs), _slot_types(node.operator), strict=True)
    )
    return inputs, outputs


def choose_precisions(context: Context, is_exempt: Callable[[Node], bool]) -> Choice:
    main = context.model.graph
    nodes = [inner for node in (*main, main.sink) for inner in node.walk()]
    measured = magnitudes(context.model, context.plan.ranges)
    exact = fragile.exact_arithmetic(nodes) | fragile.input_arithmetic(nodes)
    wide = fragile.wide_arithmetic(nodes, fragile.mask_inputs(main, nodes))
    choice, kept, unreached = Choice(set(), set()), 0, 0
    for node in nodes:
        if node in exact or is_exempt(node) or not _has_float16_form(node):
            continue
        if context.target.fails_in_float16(node.op, node.operator.opset):
            continue
        inputs, outputs = float16_slots(node)
        values = [node.inputs[i] for i in inputs] + [node.outputs[i] for i in outputs]
        misfits = [value for value in values if not fragile.fits(value, measured)]
        if not misfits and node not in wide:
            choice.computing.add(node)
            continue
        kept += 1
        unreached += any(value.producer is node and value not in measured for value in misfits)
        if not any(map(is_weight, misfits)):
            choice.storing.add(node)
    if kept > unreached:
        context.note(f"--fp16 kept {kept - unreached} nodes in float32, as their values may not fit float16.")
    if unreached:
        context.note(
            f"--fp16 kept {unreached} nodes in float32, as no test input reached them; --data could."
        )
    _drop_islands(nodes, choice.computing)
    _shorten_border(nodes, choice.computing)
    return choice


def _has_float16_form(node: Node) -> bool:
    if node.operator.schema is None or node.subgraphs or node.frozen or node.op in FRAGILE:
        return False
    if any(
        value.name and (not value.dtype or value.container is not None)
        for value in node.inputs + node.outputs
    ):
        return False
    if node.op in ("", "Constant", *SHAPE_READERS) or is_quantized(node):
        return False
    if node.op == "Cast":
        return node.output.dtype == dtypes.FLOAT
    return any(float16_slots(node))


def _drop_islands(nodes: list[Node], computing: set[Node]) -> None:
    """Leave in float32 each connected group with no layer, whose Casts would gain nothing."""
    has_layers = any(map(is_layer, nodes))
    seen: set[Node] = set()
    for start in nodes:
        if start not in computing or start in seen:
            continue
        group = [start]
        seen.add(start)
        for node in group:
            sources = [value.producer for value in node.inputs if value.dtype == dtypes.FLOAT]
            readers = [use[0] for v in node.outputs if v.dtype == dtypes.FLOAT for use in v.uses]
            for other in (*sources, *readers):
                if other in computing and other not in seen:
                    seen.add(other)
                    group.append(other)
        is_all = not has_layers and len(group) == len(computing)
        if not any(map(is_layer, group)) and (not is_all or all(node.op in MOVING for node in group)):
            computing.difference_update(group)


def _shorten_border(nodes: list[Node], computing: set[Node]) -> None:
    """Give back to float32 each node without weights that costs more Casts than it saves."""
    readers: dict[Value, list[int]] = {}  # How many reads of a value are in float32, and how many in float16.
    for node in nodes:
        for value, is_float16 in _reads(node, computing):
            readers.setdefault(value, [0, 0])[is_float16] += 1

    def count_casts(values: Collection[Value]) -> int:
        return sum(
            readers[value][value.producer not in computing] > 0 for value in values if value in readers
        )

    def switch(node: Node) -> None:
        for value, is_float16 in _reads(node, computing):
            readers[value][is_float16] -= 1
        computing.symmetric_difference_update([node])
        for value, is_float16 in _reads(node, computing):
            readers[value][is_float16] += 1

    for node in (*nodes, *reversed(nodes)):
        if node in computing and not is_layer(node):
            values = {value for value in node.inputs + node.outputs if value.dtype == dtypes.FLOAT}
            before = count_casts(values)
            switch(node)
            if count_casts(values) >= before:
                switch(node)


def _reads(node: Node, computing: set[Node]) -> list[tuple[Value, bool]]:
    """Return the computed floats whose precision matters to the node, and whether it wants float16."""
    if node.op in ("Cast", *SHAPE_READERS):
        return []
    slots = set(float16_slots(node)[0] if node in computing else ())
    return [
        (value, index in slots)
        for index, value in enumerate(node.inputs)
        if value.dtype == dtypes.FLOAT and value.const is None
    ]
