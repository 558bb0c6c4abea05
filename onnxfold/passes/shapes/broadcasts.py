"""Let operators broadcast by themselves, in place of an Expand or a ConstantOfShape before them."""

from __future__ import annotations

from onnxfold.infer import known_elements
from onnxfold.ir import Node, Shape, Value, dtypes
from onnxfold.ir.dim_bounds import at_least, is_nonzero
from onnxfold.ir.dim_math import broadcast_shapes
from onnxfold.ops.traits import BROADCASTING, COMMUTATIVE, ELEMENTWISE, NEUTRAL, UNARY
from onnxfold.passes.common.users import shows_sign_of_zero
from onnxfold.passes.shapes.spreads import Broadcast, broadcast_of, can_drop_spread, may_read_spread
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "drop-broadcasts",
    Phase.SIMPLIFY,
    "Remove Expand and ConstantOfShape where their readers broadcast anyway, or else apply them last.",
)


@PASS.rule(*BROADCASTING, "Expand", "MatMul", exact=True)
def drop_needless_broadcast(node: Node, build: Builder) -> Outcome:
    """An operand is read before its Expand, Tile or ConstantOfShape, if the result keeps its shape."""
    if node.output.shape is None or not may_read_spread(node):
        return None
    for index, value in enumerate(node.inputs[:1] if node.op == "Expand" else node.inputs):
        spread = broadcast_of(value)
        if (
            spread is not None
            and _keeps_shape(node, index, spread.shape)
            and not _may_hide_zero(node, index, spread)
        ):
            return build.like(node, *node.inputs[:index], spread.small, *node.inputs[index + 1 :])
    return None


def _may_hide_zero(node: Node, index: int, spread: Broadcast) -> bool:
    """Tell whether an integer divisor might be 0 before it is spread, and empty after."""
    if index == 0 or node.op not in ("Div", "Mod") or node.output.dtype in dtypes.FLOATS:
        return False
    if spread.constant is not None and spread.constant.uniform not in (None, 0):
        return False
    return not all(map(is_nonzero, node.inputs[index].shape or (0,)))


def _keeps_shape(node: Node, index: int, small: Shape | None) -> bool:
    shapes = [small if position == index else value.shape for position, value in enumerate(node.inputs)]
    result = node.output.shape
    if node.op == "Expand":
        shapes[1] = known_elements(node.inputs[1])
    if node.op != "MatMul":
        return result is not None and broadcast_shapes(*shapes) == result
    left, right, whole = *shapes, node.inputs[index].shape
    if not (left and right and whole and small and result) or min(len(left), len(right)) < 2:
        return False
    return small[-2:] == whole[-2:] and broadcast_shapes(left[:-2], right[:-2]) == result[:-2]


@PASS.rule(*NEUTRAL, exact=True)
def drop_neutral_fill(node: Node, build: Builder) -> Outcome:
    """Adding zeros or multiplying by ones, of any dynamic shape, is at most an Expand."""
    if not may_read_spread(node):
        return None
    for index in (1, 0) if node.op in COMMUTATIVE else (1,):
        spread, x = broadcast_of(node.inputs[index]), node.inputs[1 - index]
        if spread is None or (fill := spread.constant) is None or fill.size != 1:
            continue
        if fill.uniform != NEUTRAL[node.op]:
            continue
        if node.op in ("Add", "Sub") and shows_sign_of_zero(node.output):
            return None
        if x.shape is not None and x.shape == node.output.shape:
            return x
        if spread.target is not None and _adds_no_axes(spread):
            return build.op("Expand", x, spread.target) if build.has("Expand") else None
    return None


def _adds_no_axes(spread: Broadcast) -> bool:
    """Tell whether the target alone decides the rank."""
    target = spread.target
    length = None if target is None else target.static_shape
    return spread.shape == () or bool(length and spread.shape and len(spread.shape) <= length[0])


@PASS.rule(*ELEMENTWISE, exact=True)
def expand_last(node: Node, build: Builder) -> Outcome:
    """Elementwise work moves before an Expand, where there is less of it; on a filled tensor it folds."""
    if not may_read_spread(node) or not build.has("Expand"):
        return None
    if node.op in ("Div", "Mod") and node.output.dtype not in dtypes.FLOATS:
        return None  # An empty result would no longer hide a division by zero.
    for value in node.inputs[:1] if node.op in UNARY else node.inputs:
        spread = broadcast_of(value)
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


def _is_small(other: Value, spread: Broadcast) -> bool:
    """Tell whether an operand leaves the work smaller than the expanded tensor, or is expanded alike."""
    theirs = broadcast_of(other)
    if theirs is not None and theirs.target is spread.target:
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


@PASS.rule("Gather", keeps_bits=True)
def gather_before_expand(node: Node, build: Builder) -> Outcome:
    """Rows are looked up before their indices are expanded, if a broadcasting operator reads them next."""
    table, indices = node.inputs
    reader = node.output.sole_user(*BROADCASTING)
    spread = broadcast_of(indices) if reader is not None and node.attr("axis") == 0 else None
    if reader is None or spread is None or spread.shape is None or not table.shape or not indices.shape:
        return None
    # An empty batch may have hidden an index that is out of range.
    row = None if spread.constant is None else spread.constant.uniform
    in_range = row is not None and at_least(table.shape[0], max(row + 1, -row))
    if not in_range and not all(is_nonzero(size) or size in spread.shape for size in indices.shape):
        return None
    position = reader.inputs.index(node.output)
    if not can_drop_spread(reader) or not _keeps_shape(reader, position, spread.shape + table.shape[1:]):
        return None
    rows = build.like(node, table, spread.small)
    return {reader.output: build.like(reader, *[rows if v is node.output else v for v in reader.inputs])}
