"""Choose the nodes that can compute in float16."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cache

import numpy as np

from onnxfold.ir import Node, Tensor, Value, dtypes
from onnxfold.ir.operators import Operator
from onnxfold.passes.common.operators import RANDOM, RESHAPES
from onnxfold.rewrite import Context

HALF_MAX = 65504.0
HALF_SMALLEST_NORMAL = 2.0**-14
# Real inputs go further than test inputs.
HEADROOM = 4

# They sum many terms, square, index by a float, or turn a last bit into a whole step.
_FRAGILE = RANDOM | {
    "Ceil", "CumProd", "CumSum", "DFT", "DequantizeLinear", "Det", "DynamicQuantizeLinear", "Exp", "Floor",
    "GridSample", "Log", "MelWeightMatrix", "Mod", "NonMaxSuppression", "Pow", "QuantizeLinear", "Range",
    "Reciprocal", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSum",
    "ReduceSumSquare", "RoiAlign", "Round", "STFT", "Upsample",
}  # fmt: skip
# They only move data, so their precision is that of their neighbours.
_MOVES = RESHAPES | {"Concat", "Expand", "Gather", "Identity", "Pad", "Slice", "Split", "Tile", "Transpose"}
_SHAPE_READERS = ("Shape", "Size")
_HEAVY = frozenset({"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"})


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


def half_slots(node: Node) -> tuple[list[int], list[int]]:
    """Return the positions of the float32 inputs and outputs that become float16 with the node."""
    inputs, outputs = (
        [i for i, value in enumerate(values) if value.dtype == dtypes.FLOAT and kinds[min(i, len(kinds) - 1)]]
        for values, kinds in zip((node.inputs, node.outputs), _slot_types(node.operator), strict=True)
    )
    return inputs, outputs


def choose_half_nodes(
    context: Context,
    ranges: Mapping[str, float],
    float32_ops: Collection[str],
    float32_nodes: Collection[str],
) -> set[Node]:
    main = context.model.graph
    ranges = {
        **ranges,
        **{v.name: ranges.get(i.name, 0) for v, i in zip(main.outputs, main.output_infos, strict=True)},
    }
    nodes = main.all_nodes()
    exact = _exact_arithmetic(nodes)
    half: set[Node] = set()
    overflowing = 0
    for node in nodes:
        if node in exact or node.op in float32_ops or node.name in float32_nodes or not _has_half_form(node):
            continue
        inputs, outputs = half_slots(node)
        values = [node.inputs[i] for i in inputs] + [node.outputs[i] for i in outputs]
        if all(_fits(value, ranges) for value in values):
            half.add(node)
        else:
            overflowing += 1
    if overflowing:
        context.note(f"--fp16 kept {overflowing} nodes in float32, as their values do not fit float16.")
    _drop_islands(nodes, half)
    return half


def _has_half_form(node: Node) -> bool:
    if node.operator.schema is None or node.subgraphs or node.frozen or node.op in _FRAGILE:
        return False
    if any(
        value.name and (not value.dtype or value.container is not None)
        for value in node.inputs + node.outputs
    ):
        return False
    if node.op == "Cast":
        return dtypes.FLOAT in (node.inputs[0].dtype, node.output.dtype)
    if node.op in ("BitCast", "CastLike", "Constant", "EyeLike", *_SHAPE_READERS):
        return False
    return any(half_slots(node))


def _fits(value: Value, ranges: Mapping[str, float]) -> bool:
    if value.const is not None:
        return _constant_fits(value.const)
    fill = value.producer.attr("value") if value.producer and value.producer.op == "ConstantOfShape" else None
    if fill is not None:
        return _constant_fits(fill)
    largest = ranges.get(value.name, 0.0)
    return largest * HEADROOM <= HALF_MAX and not 0 < largest < HALF_SMALLEST_NORMAL


def _constant_fits(tensor: Tensor) -> bool:
    """An epsilon must not vanish, and the lowest float must not become an infinity."""
    largest = tensor.max_abs
    if not tensor.all_finite:
        array = tensor.numpy()
        largest = np.abs(array[np.isfinite(array)]).max(initial=0)
    return bool(largest <= HALF_MAX and not 0 < largest < HALF_SMALLEST_NORMAL)


def _exact_arithmetic(nodes: list[Node]) -> set[Node]:
    """Find the floats that count: sizes, positions and angles, of which float16 holds 2,048 at most."""
    exact: set[Node] = set()
    counted: set[Value] = set()
    for node in nodes:
        floats = [value for value in node.inputs if value.dtype == dtypes.FLOAT and value.const is None]
        starts = node.op == "Range" or (
            node.op == "Cast" and node.inputs[0].dtype in (dtypes.INT32, dtypes.INT64)
        )
        if starts or (floats and all(value in counted for value in floats)):
            exact.add(node)
            if node.op not in ("Sin", "Cos") and not (node.op in _HEAVY and _has_weights(node)):
                counted.update(node.outputs)
            elif node.op in _HEAVY:
                exact.discard(node)
    return exact


def _has_weights(node: Node) -> bool:
    return any(value.const is not None and value.const.size > 1024 for value in node.inputs)


def _drop_islands(nodes: list[Node], half: set[Node]) -> None:
    """Leave in float32 each connected group with no weights or product, whose Casts would gain nothing."""
    seen: set[Node] = set()
    visited: set[Value] = set()
    for start in nodes:
        if start not in half or start in seen:
            continue
        group = [start]
        seen.add(start)
        for node in group:
            for value in node.inputs + node.outputs:
                if value.dtype != dtypes.FLOAT or value.const is not None or value in visited:
                    continue
                visited.add(value)
                for other in [value.producer, *value.users]:
                    if other in half and other not in seen:
                        seen.add(other)
                        group.append(other)
        worthwhile = any(node.op in _HEAVY or _has_weights(node) for node in group)
        if not worthwhile and (len(group) < len(half) or all(node.op in _MOVES for node in group)):
            half.difference_update(group)
