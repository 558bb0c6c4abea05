"""Recognize tensors that only repeat a smaller one."""

from __future__ import annotations

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.ir import ArrayTensor, Node, Shape, Tensor, Value, dtypes
from onnxfold.ops.accessors import broadcasts
from onnxfold.ops.traits import COPYING
from onnxfold.tuples import NamedTuple

_SPREADERS = frozenset({"Expand", "ConstantOfShape", "Tile"})
# Each element of their result is one of the first input's.
_PICKERS = COPYING - _SPREADERS
_MAX_OPERANDS = 8
_MAX_FILL_SIZE = 4096


class Broadcast(NamedTuple):
    """The output of `node` is `small`, broadcast."""

    small: Value | Tensor
    node: Node

    @property
    def shape(self) -> Shape | None:
        return self.small.shape

    @property
    def constant(self) -> Tensor | None:
        return self.small if isinstance(self.small, Tensor) else self.small.const

    @property
    def target(self) -> Value | None:
        """The list to which an Expand would broadcast `small`, for the same result."""
        return self.node.inputs[-1] if self.node.op in ("Expand", "ConstantOfShape") else None


def broadcast_of(value: Value) -> Broadcast | None:
    node = value.producer
    if node is None or node.frozen:
        return None
    if node.op in _PICKERS:
        fill = _fill(node.inputs[0]) if value.symbolic is None else None
        return None if fill is None else Broadcast(fill, node)
    if node.op == "ConstantOfShape":
        given = node.attr("value")
        return Broadcast(ArrayTensor(np.zeros((), np.float32)) if given is None else _first(given), node)
    if node.op == "Tile":
        shape, repeats = node.inputs[0].shape, known_elements(node.inputs[1])
        if (
            shape is None
            or repeats is None
            or not all(1 in pair for pair in zip(shape, repeats, strict=False))
        ):
            return None
    return Broadcast(node.inputs[0], node) if node.op in _SPREADERS else None


def fill_of(value: Value) -> Tensor | None:
    """Return, as a scalar, the one element that a tensor of dynamic shape is filled with."""
    spread = broadcast_of(value)
    fill = None if spread is None else spread.constant
    return _first(fill) if fill is not None and fill.size == 1 else None


def _fill(value: Value) -> Tensor | None:
    const = value.const
    if const is None:
        return fill_of(value) if value.made_by(*_SPREADERS) else None
    if not 0 < const.size <= _MAX_FILL_SIZE or const.dtype == dtypes.STRING:
        return None
    first = _first(const)
    return first if const.numpy().tobytes() == first.numpy().tobytes() * const.size else None


def _first(tensor: Tensor) -> Tensor:
    return ArrayTensor(tensor.numpy().reshape(-1)[:1].reshape(()))


def can_drop_spread(node: Node) -> bool:
    """Tell whether an elementwise node broadcasts by itself, and has few enough operands to look at."""
    return broadcasts(node) and len(node.inputs) <= _MAX_OPERANDS


def may_read_spread(node: Node) -> bool:
    """A quick test that spares most nodes the closer look."""
    for value in node.inputs:
        source = value.producer
        if source is not None and source.op in _PICKERS:
            data = source.inputs[0]
            if data.const is not None or (data.producer is not None and data.producer.op in _SPREADERS):
                return can_drop_spread(node)
        elif source is not None and source.op in _SPREADERS:
            return can_drop_spread(node)
    return False
