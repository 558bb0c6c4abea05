"""What layout rules ask about the nodes around them."""

from __future__ import annotations

import math
from collections.abc import Container
from functools import lru_cache

from onnxfold.ir import Node, Shape, Value, dtypes
from onnxfold.ops.traits import BROADCASTING, LINEAR_LAYERS
from onnxfold.rewrite import Builder

# Siblings are looked for among at most this many readers, which keeps the work linear.
MAX_READERS = 64
# The most indices that a rule writes out for a Gather, since each such table enlarges the file.
MAX_INDICES = 128
# Every runtime can move elements of these types with any layout operator.
MOVABLE = dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL}

_TYPICAL_SIZE = 16  # What a size that is not known counts as.
_MANY_ELEMENTS = 1024
_LAYERS = LINEAR_LAYERS | {"BatchNormalization"}
_ACTIVATIONS = frozenset({"Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"})


def producer_beside(value: Value, reader: Node, *ops: str) -> Node | None:
    """Like `Value.made_by`, for a producer in the reader's own graph."""
    return value.made_by(*ops) if value.graph is reader.graph else None


def readers_among(value: Value, ops: Container[str]) -> list[Node]:
    """Return the readers in the value's own graph that apply one of `ops`, in order."""
    if len(value.uses) > MAX_READERS:
        return []
    found = [node for node in value.users if node.op in ops and node.graph is value.graph and not node.frozen]
    return sorted(found, key=lambda reader: reader.order)


def siblings(node: Node, *ops: str) -> list[Node]:
    """Return the nodes of this graph, in order, that apply one of `ops` to the node's first input."""
    uses = node.inputs[0].uses
    if len(uses) > MAX_READERS:
        return []
    found = [r for r, index in uses if index == 0 and r.op in ops and r.graph is node.graph and not r.frozen]
    return sorted(found, key=lambda reader: reader.order)


def is_fused_at_load(node: Node, build: Builder) -> bool:
    """Tell whether the target would run this node as part of the layer before it."""
    makers = [v.producer for v in node.inputs if v.producer and build.target.fuses("layer-activation")]
    if node.op == "Add":
        return any(maker.op in ("Conv", "MatMul") for maker in makers)
    return node.op in _ACTIVATIONS and any(
        maker.op in _LAYERS or (maker.op == "Add" and is_fused_at_load(maker, build)) for maker in makers
    )


@lru_cache(maxsize=256)
def typical_count(shape: Shape) -> float:
    """Return about how many elements a tensor has, to compare costs."""
    return math.prod(float(size) if isinstance(size, int) else _TYPICAL_SIZE for size in shape)


def would_broadcast_slowly(node: Node, shape: Shape, build: Builder) -> bool:
    old = node.output.shape or ()
    if shape[-1:] != (1,) or old[-1:] == (1,) or typical_count(old) < _MANY_ELEMENTS:
        return False
    broadcasts = node.op in BROADCASTING and any(value.shape != old for value in node.inputs)
    return broadcasts and build.target.is_slow_at("broadcast-on-unit-axis")


def holds_sizes(value: Value) -> bool:
    """Tell whether a value is part of shape arithmetic, which has a canonical form of its own."""
    return value.symbolic is not None


def same_work(first: Node, second: Node) -> bool:
    """Tell whether two nodes apply one operator with equal attributes, whatever they read."""
    return (
        first.operator is second.operator
        and len(first.inputs) == len(second.inputs)
        and len(first.outputs) == len(second.outputs)
        and first.attribute_key() == second.attribute_key()
    )
