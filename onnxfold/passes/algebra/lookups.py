"""Work on few possible values is done ahead of time: on a table, one-hot rows or the cases of a mask."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxfold.evaluate import NodeEvaluator, numpy_kernel
from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.traits import COMPARISONS, ELEMENTWISE
from onnxfold.passes.algebra.definitions import FORMULAS, LOOKUPS
from onnxfold.passes.common.matching import with_constant
from onnxfold.passes.common.ranges import NUMBERS, range_of
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layers.linear import Dense, matrix, read_dense
from onnxfold.rewrite import Builder, Outcome

_INDEX_TYPES = (dtypes.INT32, dtypes.INT64)
_MAX_TABLE_BYTES = 4 * 2**20
_MAX_STEPS = 24
_MAX_READERS = 8


@LOOKUPS.rule("MatMul", "Gemm", exact=True)
def one_hot_product_to_gather(node: Node, build: Builder) -> Outcome:
    """One-hot rows times constant weights are a Gather. An index out of range still selects nothing."""
    source = node.inputs[0].sole_producer("OneHot", "Cast")
    dense = None if source is None else read_dense(node)
    if source is None or dense is None:
        return None
    indices = (
        _one_hot_indices(source, dense) if source.op == "OneHot" else _compared_indices(source, dense, build)
    )
    weight = dense.weight.const
    # With an infinite weight, the zeros of every row give NaN.
    if indices is None or indices.dtype not in _INDEX_TYPES or weight is None or not weight.all_finite:
        return None
    found, count = range_of(indices), dense.inputs
    wraps = source.op == "OneHot" and found.low < 0
    blocks = [True]
    if found.low < (-count if wraps else 0) or found.high >= count:
        if not build.can_use("Clip", indices.dtype) or (wraps and weight.nbytes > SMALL_BYTES):
            return None
        # Both ends of the Clip land on one row of zeros, which Gather also reaches from the back.
        indices = _clip_indices(indices, -count - 1 if wraps else -1, count, build)
        blocks = [True, False, True] if wraps else [True, False]

    def table(array: Array) -> Array:
        rows = np.concatenate(
            [matrix(array, dense) if full else np.zeros((1, dense.outputs)) for full in blocks]
        )
        return rows if dense.bias is None else np.asarray(rows + dense.bias)

    height = sum(count if full else 1 for full in blocks)
    return build.op("Gather", build.derive(table, dense.weight, shape=(height, dense.outputs)), indices)


def _clip_indices(indices: Value, low: int, high: int, build: Builder) -> Value:
    if build.target.avoids("integer-clip") and (as_floats := build.clip_as_floats(indices, low, high)):
        return as_floats
    clipped = build.clip(indices, low, high)
    is_lacking = clipped.producer is not None and build.context.is_unwanted(clipped.producer)
    return build.clip(build.cast(indices, dtypes.INT64), low, high) if is_lacking else clipped


def _one_hot_indices(node: Node, dense: Dense) -> Value | None:
    indices, depth, values = node.inputs
    if depth.scalar != dense.inputs or values.array is None or values.array.tolist() != [0, 1]:
        return None
    if node.attr("axis") not in (-1, indices.rank):
        return None
    # Runtimes disagree on negative indices before opset 11.
    return indices if node.version >= 11 or range_of(indices).low >= 0 else None


def _compared_indices(cast: Node, dense: Dense, build: Builder) -> Value | None:
    """Read `x[..., None] == arange(n)`."""
    if (operands := with_constant(cast.inputs[0].sole_producer("Equal"))) is None:
        return None
    x, classes = operands
    if not x.shape or x.shape[-1] != 1 or (classes.rank or 0) > len(x.shape) or classes.array is None:
        return None
    if classes.array.shape[-1:] != (dense.inputs,) or classes.array.size != dense.inputs:
        return None
    return build.squeeze(x, [-1]) if np.array_equal(classes.array.ravel(), np.arange(dense.inputs)) else None


@LOOKUPS.rule("Gather", exact=True)
def precompute_table(node: Node, build: Builder) -> Outcome:
    """Elementwise work on the rows gathered from a small table is done on the table instead."""
    table = node.inputs[0]
    if (
        table.const is None
        or table.const.nbytes > _MAX_TABLE_BYTES
        or node.attr("axis")
        or not can_rewrite(table)
    ):
        return None
    steps = _steps_on_rows(node.output, len(table.const.shape) - 1)
    if (
        not steps
        or dtypes.byte_count(steps[-1].output.dtype, table.const.size) > table.const.nbytes + SMALL_BYTES
    ):
        return None
    tables = {node.output: table}
    for step in steps:
        if (result := _precomputed(step, tables, build)) is None:
            return None
        tables[step.output] = result
    shape = table.const.shape
    result = build.derive(lambda array: array.reshape(shape), tables[steps[-1].output], shape=shape)
    return {steps[-1].output: build.like(node, result, node.inputs[1])}


def _steps_on_rows(rows: Value, row_rank: int) -> list[Node]:
    """Return the longest run of elementwise nodes after which only the last one's result is still read."""
    steps: list[Node] = []
    waiting: dict[Node, None] = {}
    known, longest = {rows}, 0
    value = rows
    while len(steps) < _MAX_STEPS and len(value.uses) <= _MAX_READERS:
        waiting.update(dict.fromkeys(value.users))
        if not waiting or any(node.graph is not rows.graph for node in waiting):
            break
        node = min(waiting, key=lambda other: other.order)
        del waiting[node]
        value = node.output if node.op in ELEMENTWISE else rows
        if value is rows or node.frozen or value.dtype in (0, dtypes.STRING) or value.shape != rows.shape:
            break
        if rows.shape is None or not all(
            v in known or _is_same_for_all_rows(v, row_rank) for v in node.inputs
        ):
            break
        steps.append(node)
        known.add(value)
        longest = longest if waiting else len(steps)
    return steps[:longest]


def _is_same_for_all_rows(value: Value, row_rank: int) -> bool:
    shape = value.static_shape or ()
    varies = any(size != 1 for size in shape[: max(len(shape) - row_rank, 0)])
    return not value.name or (value.const is not None and not varies)


@FORMULAS.rule("Add", "Sub", "Mul", "Div", "Neg", "Cast", *COMPARISONS, exact=True)
def precompute_mask_values(node: Node, build: Builder) -> Outcome:
    """Scalar arithmetic on a cast mask, as in `(1 - mask) * -1e4`, becomes a Where, a Cast or the mask."""
    variables = [value for value in node.inputs if value.const is None]
    source = variables[0].made_by("Cast", "Where") if len(variables) == 1 else None
    if source is None or source.inputs[0].dtype != dtypes.BOOL or node.output.dtype not in NUMBERS:
        return None
    mask, x = source.inputs[0], variables[0]
    numbers = [value for value in (*source.inputs[1:], *node.inputs) if value is not x]
    if x.dtype not in NUMBERS or not all(value.scalar is not None for value in numbers):
        return None
    # A mask that others read too stays, and a Where is slower than the node that it would replace.
    if node.output.dtype != dtypes.BOOL and (len(x.uses) > 1 or source.graph is not node.graph):
        return None
    cases = source.inputs[1:] or [build.const(number, x.dtype) for number in (1, 0)]
    yes, no = (_precomputed(node, {x: case}, build) for case in cases)
    return None if yes is None or no is None else _choose(mask, yes, no, build)


def _choose(mask: Value, yes: Value, no: Value, build: Builder) -> Value | None:
    cases, keeps_rank = (yes.scalar, no.scalar), max(yes.rank or 0, no.rank or 0) <= (mask.rank or 0)
    if cases == (1, 0) and not np.signbit(no.scalar) and keeps_rank:
        return build.cast(mask, yes.dtype)
    if yes.dtype != dtypes.BOOL:
        return build.op("Where", mask, yes, no) if build.has("Where") else None
    if yes.scalar == no.scalar:
        return None
    true = np.ones(max(yes.static_shape or (), no.static_shape or ()), bool)
    return build.op("And" if yes.scalar else "Xor", mask, true)


def _precomputed(node: Node, stand_ins: Mapping[Value, Value], build: Builder) -> Value | None:
    """Return the constant that the node gives when these constants replace its variable inputs."""
    result = build.like(node, *[stand_ins.get(value, value) for value in node.inputs])
    copy = result.producer
    assert copy is not None
    if result.dtype and (kernel := numpy_kernel(copy)) is not None:
        sources = [value for value in copy.inputs if value.const is not None]
        return build.derive(kernel, *sources, shape=result.static_shape, dtype=result.dtype)
    arrays = build.context.state(NodeEvaluator).run(copy, build.model)
    return None if arrays is None else build.const(arrays[0])
