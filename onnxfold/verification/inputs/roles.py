"""What an input means, read from the nodes that use it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from onnx import TensorProto

from onnxfold.ir import Array, Node, Tensor, Value, dtypes
from onnxfold.ops.traits import COMPARISONS, RECURRENT
from onnxfold.verification.probes.flow import LAYOUT_OPS

_INDEXING = frozenset({"Gather", "GatherElements", "GatherBlockQuantized", "ScatterElements", "Scatter"})
_INDEX_ARITHMETIC = frozenset({"Add", "Sub", "Clip", "Min", "Max", "Mod", "Where", "ReduceMax"})
# The position of the input that holds each sequence's length.
_LENGTH_INPUTS = {**dict.fromkeys(RECURRENT, 4), "ReverseSequence": 1, "GroupQueryAttention": 5}
# The positions of past keys and values.
_CACHE_INPUTS = {"GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7), "Attention": (4, 5)}
_MASK_READERS = frozenset({"Where", "And", "Not", "Attention", "MultiHeadAttention"})
_MOST_VISITS = 300


@dataclass
class Role:
    """All that the readers of one input say about its values."""

    table_size: int | None = None  # It indexes an axis of this length.
    indexes: list[tuple[Value, int]] = field(default_factory=list)  # The tables and axes that it indexes.
    compared: list[Any] = field(default_factory=list)  # Values on either side of its comparisons.
    is_mask: bool = False
    is_length: bool = False
    is_position: bool = False
    may_be_nan: bool = False
    cache_axis: int | None = None  # New keys or values are appended to it along this axis.
    fixed: dict[int, int] = field(default_factory=dict)  # Sizes that a weight forces, by axis.
    rank: int | None = None
    operand_of: tuple[str, int] | None = None  # An operator that takes it as a shape, an axis or a count.
    resizes: str | None = None  # It holds the scales or the sizes by which this tensor is resized.


def role_of(value: Value, dtype: int, rank: int | None, name: str) -> Role:
    role = Role()
    is_whole = dtype in dtypes.INTEGERS or dtype == dtypes.BOOL
    for node, index in _readers(value, is_whole):
        _note_use(role, node, index, is_whole)
    copies = [node.output for node in value.users if node.op in ("Identity", "Cast")]
    for node, index in [use for same in (value, *copies) for use in same.uses]:
        _note_shape(role, node, index, dtype, rank)
    # Exporters keep the names of the arguments, which tell apart what uses leave open.
    name = name.lower()
    per_token = rank is None or rank > 1
    role.is_mask = ("mask" in name or (role.is_mask and is_whole and per_token)) and role.table_size is None
    role.is_position = is_whole and (role.is_position or "position" in name)
    role.is_length = dtype in dtypes.INTEGERS and (role.is_length or "len" in name) and not per_token
    role.compared = list(dict.fromkeys(role.compared))
    return role


def small_constant(value: Value | None) -> Array | None:
    """Return the contents of a constant that was not left in its file, looking through casts."""
    while (
        value is not None and value.const is None and (node := value.made_by("Cast", "Identity", "Unsqueeze"))
    ):
        value = node.inputs[0]
    tensor = None if value is None else value.const
    if tensor is None or tensor.size > 4096:
        return None
    return None if tensor.header and tensor.header.data_location == TensorProto.EXTERNAL else tensor.numpy()


def stated_shape(value: Value) -> tuple[int | None, ...] | None:
    """Return the shape of a weight, quantized or not, or of an input."""
    while node := value.made_by("Cast", "Identity", "DequantizeLinear", "QuantizeLinear"):
        value = node.inputs[0]
    if isinstance(tensor := value.const or value.stored, Tensor):
        return tensor.shape
    if value.declared is None or not value.declared.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.dim_value > 0 else None for dim in value.declared.type.tensor_type.shape.dim
    )


def _readers(value: Value, is_whole: bool) -> Iterator[tuple[Node, int]]:
    """Yield the uses of a value and of its rearranged copies."""
    seen, pending = {value}, [value]
    for current in pending:
        for node, index in current.uses:
            yield node, index
            copies = node.op in LAYOUT_OPS and (index == 0 or node.op == "Concat")
            shifts = is_whole and node.op in _INDEX_ARITHMETIC and (node.op, index) != ("Where", 0)
            following = list(node.outputs) if copies or shifts else []
            if node.op == "Loop" and 2 <= index < len(node.subgraphs[0].inputs):
                following = [node.subgraphs[0].inputs[index]]
            if len(seen) < _MOST_VISITS:
                pending += [output for output in following if output not in seen]
                seen.update(following)


def _note_use(role: Role, node: Node, index: int, is_whole: bool) -> None:
    op = node.operator.name
    other = node.input(1 - index) if index < 2 else None
    if op in _INDEXING and index == 1:
        _note_table(role, node.inputs[0], node.attr("gather_axis" if "Block" in op else "axis", 0))
    elif op == "EmbedLayerNormalization" and index < 2:
        _note_table(role, node.inputs[index * 2 + 2], 0)
    elif op == "RotaryEmbedding" and is_whole:
        role.is_position = True
        _note_table(role, node.inputs[2], 0)
    elif op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss") and index == 1:
        _note_table(role, node.inputs[0], 1)
    elif op == "OneHot" and index == 0 and (depth := small_constant(other)) is not None:
        role.table_size = int(depth.max())
    elif op in COMPARISONS:
        _note_comparison(role, op, other, is_whole)
    elif _LENGTH_INPUTS.get(op) == index:
        role.is_length = True
    elif op in ("Resize", "Upsample") and index >= (1 if len(node.inputs) == 2 else 2):
        role.resizes = node.inputs[0].name
    elif op == "IsNaN":
        role.may_be_nan = True
    elif op in _MASK_READERS and (op != "Where" or index == 0):
        role.is_mask = True
    elif (op, index) == ("Sub", 1) and (one := small_constant(other)) is not None:
        role.is_mask = role.is_mask or bool((one == 1).all())
    elif op == "Cast" and node.attr("to") == dtypes.BOOL:
        role.is_mask = True
    elif is_whole and index and op in ("Reshape", "Expand", "Slice", "Squeeze", "Unsqueeze", "Transpose"):
        role.operand_of = role.operand_of or (op, index)


def _note_table(role: Role, table: Value, axis: int) -> None:
    shape = stated_shape(table)
    role.indexes.append((table, axis))
    size = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
    if size:
        role.table_size = min(size, role.table_size or size)


def _note_comparison(role: Role, op: str, other: Value | None, is_whole: bool) -> None:
    constant = small_constant(other)
    if constant is None:
        while other is not None and other.producer is not None and other.producer.op in LAYOUT_OPS:
            other = other.producer.inputs[0]
        role.is_length = role.is_length or (other is not None and other.made_by("Range") is not None)
        return
    values = [v for v in constant.ravel().tolist() if not isinstance(v, float) or math.isfinite(v)]
    if op != "Equal" and len(values) > 2 and values == list(range(len(values))):
        role.is_length, role.table_size = True, len(values) + 1  # A range that was folded.
    elif op == "Equal":
        role.compared += values
    else:
        role.compared += [
            v + step * (1 if is_whole else abs(v) / 8 or 0.5) for v in values[:4] for step in (1, 0, -1)
        ]


def _note_shape(role: Role, node: Node, index: int, dtype: int, rank: int | None) -> None:
    op = node.operator.name
    weight = stated_shape(node.inputs[1]) if index == 0 and len(node.inputs) > 1 else None
    if op == "Concat" and index == 0 and dtype in dtypes.FLOATS and (rank or 0) >= 3:
        is_computed = any(value.producer and value.const is None for value in node.inputs[1:])
        if is_computed and _is_returned(node.output):
            role.cache_axis = node.attr("axis") % (rank or 1)
    elif index in _CACHE_INPUTS.get(op, ()) and (rank or 0) >= 4:
        role.cache_axis = (rank or 0) - 2
    elif (
        weight
        and weight[0]
        and op in ("Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization")
    ):
        channels = (weight[1] or 0) * node.attr("group", 1) if op == "Conv" else weight[0]
        role.fixed[1], role.rank = channels, len(weight) if len(weight) > 1 else 4
    elif weight and op == "MatMul":
        role.fixed[-1] = weight[-min(len(weight), 2)] or 0
    elif weight and (op in ("GRU", "LSTM", "RNN") or (op == "Gemm" and not node.attr("transA"))):
        inner = weight[0] if op == "Gemm" and not node.attr("transB") else weight[-1]
        role.fixed[-1], role.rank = inner or 0, len(weight)


def _is_returned(value: Value) -> bool:
    return value.is_output or any(n.op in ("Identity", "Cast") and n.output.is_output for n in value.users)
