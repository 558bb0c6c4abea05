"""Let operators broadcast by themselves, in place of an Expand or a ConstantOfShape before them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.ir import ArrayTensor, Node, Shape, Tensor, Value, dtypes
from onnxfold.ir.dim_math import broadcast_shapes
from onnxfold.passes.common.operators import BROADCASTING, RESHAPES, UNARY
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "drop-broadcasts",
    Phase.SIMPLIFY,
    "Remove Expand and ConstantOfShape where their readers broadcast anyway, or else apply them last.",
)

_SPREADERS = ("Expand", "ConstantOfShape", "Tile")
# The types for which onnxruntime has an Expand.
_EXPANDABLE = dtypes.INTEGERS | {dtypes.FLOAT, dtypes.DOUBLE, dtypes.FLOAT16, dtypes.BOOL}
_NEUTRAL = {"Add": 0, "Or": 0, "Xor": 0, "Mul": 1, "And": 1, "Sub": 0, "Div": 1}
_MAX_OPERANDS = 8


class _Spread(NamedTuple):
    """A tensor that is a smaller one, broadcast."""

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
        return None if self.node.op == "Tile" else self.node.inputs[-1]


def _spread_of(value: Value) -> _Spread | None:
    node = value.made_by(*_SPREADERS)
    if node is None:
        return None
    if node.op == "ConstantOfShape":
        fill = node.attr("value")
        return _Spread(
            ArrayTensor(np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())), node
        )
    x = node.inputs[0]
    if node.op == "Tile":
        repeats = known_elements(node.inputs[1])
        if (
            x.shape is None
            or repeats is None
            or not all(1 in pair for pair in zip(x.shape, repeats, strict=False))
        ):
            return None
    return _Spread(x, node)


def fill_of(value: Value) -> Tensor | None:
    """Return the one element that a tensor of dynamic shape is filled with."""
    if (reshape := value.made_by(*RESHAPES)) is not None:
        value = reshape.inputs[0]
    spread = _spread_of(value)
    fill = None if spread is None else spread.constant
    return fill if fill is not None and fill.size == 1 else None


def _may_read_spread(node: Node) -> bool:
    for value in node.inputs:
        if value.producer is not None and value.producer.op in _SPREADERS:
            broadcasts = node.version >= 8 or node.op not in ("Max", "Min", "Sum", "Mean")
            return broadcasts and len(node.inputs) <= _MAX_OPERANDS
    return False


@PASS.rule(*sorted(BROADCASTING), "Expand", "MatMul")
def drop_needless_broadcast(node: Node, build: Builder) -> Outcome:
    """An operand is read before its Expand, Tile or ConstantOfShape, if the result keeps its shape."""
    if node.output.shape is None or not _may_read_spread(node):
        return None
    for index, value in enumerate(node.inputs[:1] if node.op == "Expand" else node.inputs):
        spread = _spread_of(value)
        if spread is not None and _keeps_shape(node, index, spread.shape):
            return build.like(node, *node.inputs[:index], spread.small, *node.inputs[index + 1 :])
    return None


def _keeps_shape(node: Node, index: int, small: Shape | None) -> bool:
    shapes = [small if position == index else value.shape for position, value in enumerate(node.inputs)]
    result = node.output.shape
    if node.op == "Expand":
        shapes[1] = known_elements(node.inputs[1])
    if node.op != "MatMul":
        return broadcast_shapes(*shapes) == result
    left, right, whole = *shapes, node.inputs[index].shape
    if not (left and right and whole and small and result) or min(len(left), len(right)) < 2:
        return False
    return small[-2:] == whole[-2:] and broadcast_shapes(left[:-2], right[:-2]) == result[:-2]


@PASS.rule(*_NEUTRAL)
def drop_neutral_fill(node: Node, build: Builder) -> Outcome:
    """Adding zeros or multiplying by ones, of any dynamic shape, is at most an Expand."""
    if not _may_read_spread(node):
        return None
    for index in (1,) if node.op in ("Sub", "Div") else (1, 0):
        spread, x = _spread_of(node.inputs[index]), node.inputs[1 - index]
        if spread is None or (fill := spread.constant) is None or fill.size != 1:
            continue
        if fill.uniform != _NEUTRAL[node.op]:
            continue
        if x.shape is not None and x.shape == node.output.shape:
            return x
        if spread.target is not None and x.dtype in _EXPANDABLE and _adds_no_axes(spread):
            return build.op("Expand", x, spread.target) if build.has("Expand") else None
    return None


def _adds_no_axes(spread: _Spread) -> bool:
    """Tell whether the target alone decides the rank."""
    target = spread.target
    length = None if target is None else target.static_shape
    return spread.shape == () or bool(length and spread.shape and len(spread.shape) <= length[0])


@PASS.rule(*sorted(BROADCASTING | UNARY))
def expand_last(node: Node, build: Builder) -> Outcome:
    """Elementwise work moves before an Expand, where there is less of it; on a filled tensor it folds."""
    if not _may_read_spread(node) or node.output.dtype not in _EXPANDABLE or not build.has("Expand"):
        return None
    if node.op in ("Div", "Mod") and node.output.dtype not in dtypes.FLOATS:
        return None  # An empty result would no longer hide a division by zero.
    for value in node.inputs[:1] if node.op in UNARY else node.inputs:
        spread = _spread_of(value)
        if spread is None or spread.target is None or spread.node.graph is not node.graph:
            continue
        others = [other for other in node.inputs if other is not value and other.name]
        folds = spread.constant is not None and all(o.const is not None and o.const.size == 1 for o in others)
        # Before a tensor of full size, the Expand would only grow.
        shrinks = len(value.users) == 1 if len(value.uses) <= 3 else False
        if folds or (shrinks and all(_is_small(other, spread) for other in others)):
            small = build.like(node, *[spread.small if other is value else other for other in node.inputs])
            return build.op("Expand", small, spread.target)
    return None


def _is_small(other: Value, spread: _Spread) -> bool:
    """Tell whether an operand leaves the work smaller than the expanded tensor, or is expanded alike."""
    twin = _spread_of(other)
    if twin is not None and twin.target is spread.target:
        return True
    whole = spread.node.output.shape
    joint = broadcast_shapes(spread.shape, other.shape)
    return joint is not None and joint != whole and broadcast_shapes(whole, joint) == whole


@PASS.rule("Expand", keeps_bits=True)
def expand_to_unsqueeze(node: Node, build: Builder) -> Outcome:
    """An Expand that only adds leading axes of size 1 becomes an Unsqueeze."""
    x, shape = node.inputs[0], node.output.shape
    if x.shape is None or shape is None or shape != (1,) * (len(shape) - len(x.shape)) + x.shape:
        return None
    return build.unsqueeze(x, range(len(shape) - len(x.shape)))
