"""Count a model's arithmetic from its inferred shapes. A multiply-add is two operations."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from onnxfold.ir import Graph, Node, Value
from onnxfold.ops.traits import (
    COMPARISONS,
    LOGICAL,
    MOVING,
    POOLS,
    RECURRENT,
    SEQUENCE_MOVES,
    SHAPE_READERS,
    named,
)
from onnxfold.target.target import qualified_name

# They move, compare or convert data.
_FREE = MOVING | COMPARISONS | LOGICAL | SHAPE_READERS | SEQUENCE_MOVES | named(
    """Cast CastLike Constant ConstantOfShape Dropout EyeLike IsInf IsNaN NonZero Not OneHot Range
    ScatterElements ScatterND SequenceEmpty SequenceLength Where"""
)  # fmt: skip


class _UnknownError(Exception):
    """A shape that the count needs is not known."""


@dataclass
class Flops:
    by_operator: Counter[str] = field(default_factory=Counter)
    uncounted: Counter[str] = field(default_factory=Counter)  # Nodes, by operator.


def count_flops(graph: Graph) -> Flops:
    """An If counts as its dearer branch, and a loop's body as often as it may run, or else once."""
    flops = Flops()
    for node in graph:
        name = qualified_name(node.operator.domain, node.operator.name)
        if node.subgraphs:
            body = max(map(count_flops, node.subgraphs), key=lambda inner: inner.by_operator.total())
            trips = _trips(node)
            flops.by_operator.update(
                {op: n * (1 if trips is None else trips) for op, n in body.by_operator.items()}
            )
            flops.uncounted.update(body.uncounted + Counter({name: trips is None}))
        elif node.op not in _FREE and (not node.outputs or node.output.symbolic is None):
            try:
                flops.by_operator[name] += _FORMULAS.get(node.op, _per_element)(node)
            except (_UnknownError, AttributeError, IndexError, TypeError):  # Or it breaks its schema.
                flops.uncounted[name] += 1
    return flops


def _trips(node: Node) -> int | None:
    if node.op == "If":
        return 1
    if node.op == "Loop" and node.inputs and (count := node.inputs[0].scalar) is not None:
        return int(count) if 0 <= count < 2**31 - 1 else None  # Exporters write "no limit" as a huge one.
    if node.op == "Scan" and node.version >= 9 and node.inputs and (shape := node.inputs[-1].static_shape):
        axis: int = (node.attr("scan_input_axes") or [0])[-1]
        return shape[axis] if -len(shape) <= axis < len(shape) else None
    return None


def _shape(value: Value) -> tuple[int, ...]:
    if (shape := value.static_shape) is None:
        raise _UnknownError
    return shape


def _size(value: Value) -> int:
    return math.prod(_shape(value))


def _per_element(node: Node) -> int:
    """One operation for each element of the input or the result, whichever is larger."""
    is_known = node.op.isalnum() or "Norm" in node.op or node.op.endswith(("Gelu", "RotaryEmbedding"))
    if not is_known:
        raise _UnknownError
    return max(map(_size, [*node.inputs[:1], node.output]))


def _product(inner: Callable[[Node], int]) -> Callable[[Node], int]:
    """For operators whose every result is a dot product of this length."""
    return lambda node: 2 * _size(node.output) * inner(node)


def _convolution(weight: int) -> Callable[[Node], int]:
    return _product(lambda node: math.prod(_shape(node.inputs[weight])[1:]))


def _recurrence(node: Node) -> int:
    steps = math.prod(_shape(node.inputs[0])[:2])
    return 2 * steps * (_size(node.inputs[1]) + _size(node.inputs[2]))


def _einsum(node: Node) -> int:
    equation = node.attr("equation")
    text = equation.decode() if isinstance(equation, bytes) else str(equation)
    sizes: dict[str | int, int] = {}
    for term, value in zip(text.replace(" ", "").partition("->")[0].split(","), node.inputs, strict=False):
        shape = _shape(value)
        head, _, tail = term.partition("...")
        labels = [*head, *range(len(head) + len(tail) - len(shape), 0), *tail]
        for label, size in zip(labels, shape, strict=False):
            sizes[label] = max(size, sizes.get(label, 0))
    return min(len(node.inputs), 2) * math.prod(sizes.values())


def _attention(node: Node) -> int:
    """Queries against keys, then weights against values."""
    past = node.input(4)
    keys = _shape(node.inputs[1])[-2] + (_shape(past)[-2] if past is not None else 0)
    return 2 * keys * (_size(node.inputs[0]) + _size(node.output))


def _pool(node: Node) -> int:
    return _size(node.output) * int(math.prod(node.attr("kernel_shape")))


_MATRIX_PRODUCT = _product(lambda node: _shape(node.inputs[0])[-1])
_FORMULAS: dict[str, Callable[[Node], int]] = {
    **dict.fromkeys(
        ("MatMul", "MatMulInteger", "QLinearMatMul", "com.microsoft::MatMulNBits"), _MATRIX_PRODUCT
    ),
    **dict.fromkeys(("Conv", "ConvInteger", "DeformConv", "com.microsoft::FusedConv"), _convolution(1)),
    **dict.fromkeys(RECURRENT, _recurrence),
    **dict.fromkeys(POOLS, _pool),
    "Attention": _attention,
    "ConvTranspose": lambda node: 2 * _size(node.inputs[0]) * math.prod(_shape(node.inputs[1])[1:]),
    "Einsum": _einsum,
    "Gemm": _product(lambda node: _shape(node.inputs[0])[-2 if node.attr("transA") else -1]),
    "QLinearConv": _convolution(3),
}
