"""A Where keeps a NaN score from the result, which Attention does not. Tell when that makes no difference."""

from __future__ import annotations

from collections.abc import Iterable

from onnxfold.ir import Value, dtypes
from onnxfold.ops.traits import COPYING, LAYER_NORMS, REORDERING, named
from onnxfold.rewrite import Builder

_MAX_VISITED = 200
# A NaN in a float operand shows in the result.
_SPREADING = REORDERING | named("Add Cast Concat Expand Gather Mul Slice Split Sub Tile")
# Finite operands give finite results, short of an overflow.
_FINITE = (
    _SPREADING
    | COPYING
    | LAYER_NORMS
    | named("ConstantOfShape Cos Gemm MatMul Neg Range RotaryEmbedding Sin Trilu Where")
)


def nan_reaches_values(scored: Iterable[Value], values: Value) -> bool:
    """Tell whether a NaN in the scores' operands is in the values too, where even a weight of 0 keeps it."""
    seen, pending = _shared_sources(values), list(scored)
    for count, value in enumerate(pending):
        if value in seen or value.const is not None or (value.dtype and value.dtype not in dtypes.FLOATS):
            continue
        node = value.made_by(*_FINITE, "Div")
        if node is None or count > _MAX_VISITED or (node.op == "Div" and not node.inputs[1].scalar):
            return False
        seen.add(value)
        pending.extend(operand for operand in node.inputs if operand.name)
    return True


def _shared_sources(values: Value) -> set[Value]:
    """Return what every column of the values is computed from: a projection's input, or a single number."""
    found: set[Value] = set()
    pending = [values]
    for count, value in enumerate(pending):
        if value.dtype not in dtypes.FLOATS or count > _MAX_VISITED:
            continue
        if value.shape == ():
            found.add(value)
        elif product := value.made_by("MatMul", "Gemm"):
            found.add(source := product.inputs[0])
            while reshape := source.made_by(*REORDERING):
                found.add(source := reshape.inputs[0])
        elif node := value.made_by(*_SPREADING):
            pending.extend(node.inputs)
    return found


def zeroing_nan_rows(build: Builder, result: Value, values: Value) -> Value:
    """Stage the result that weights of 0 give in each row with a NaN score: 0, unless a value is NaN too."""
    total = build.reduce("ReduceSum", values, [], keepdims=False)
    return build.op("Where", build.op("IsNaN", result), build.op("Sub", total, total), result)
