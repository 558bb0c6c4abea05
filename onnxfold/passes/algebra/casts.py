"""Casts that lose nothing, and so need not happen."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import COMPARISONS, REORDERING
from onnxfold.passes.algebra.definitions import CASTS
from onnxfold.passes.common.ranges import NUMBERS, holds_exactly, range_of
from onnxfold.passes.common.users import shows_sign_of_zero
from onnxfold.rewrite import Builder, Outcome

_MAX_MOVES = 4
_WIDER_FLOATS = {
    dtypes.FLOAT16: (dtypes.FLOAT, dtypes.DOUBLE),
    dtypes.BFLOAT16: (dtypes.FLOAT, dtypes.DOUBLE),
    dtypes.FLOAT: (dtypes.DOUBLE,),
}
_COMPARED_TYPES = (dtypes.INT32, dtypes.INT64)


def is_lossless(x: Value, dtype: int) -> bool:
    """Tell whether casting to a type keeps every element of `x` as it is."""
    if x.dtype not in NUMBERS or dtype not in NUMBERS:
        return False
    return dtype in _WIDER_FLOATS.get(x.dtype, ()) or holds_exactly(dtype, range_of(x))


@CASTS.rule("Cast", exact=True)
def merge_casts(node: Node, build: Builder) -> Outcome:
    """A Cast reads past an earlier one that loses nothing, also through reshapes and Transposes."""
    value, target = node.inputs[0], node.attr("to")
    moves: list[Node] = []
    while len(moves) < _MAX_MOVES and (move := value.sole_producer(*REORDERING)) is not None:
        moves.append(move)
        value = move.inputs[0]
    first = value.sole_producer("Cast") if moves else value.made_by("Cast")
    if first is None or target not in NUMBERS or not _can_skip(first.inputs[0], value.dtype, target):
        return None
    x = first.inputs[0]
    if x.dtype in dtypes.FLOATS and value.dtype not in dtypes.FLOATS and shows_sign_of_zero(node.output):
        return None  # An integer has no -0.
    for move in reversed(moves):
        x = build.like(move, x, *move.inputs[1:])
    return build.cast(x, target)


def _can_skip(x: Value, middle: int, target: int) -> bool:
    if all(dtype in dtypes.INTEGERS for dtype in (x.dtype, middle, target)):
        # Only the low bits survive either way.
        return dtypes.bits(target) <= dtypes.bits(middle) or is_lossless(x, middle)
    if not is_lossless(x, middle):
        return False
    # Out of an integer type's range, an integer wraps and a float does not.
    changes_kind = (x.dtype in dtypes.FLOATS) != (middle in dtypes.FLOATS)
    return not (changes_kind and target in dtypes.INTEGERS) or is_lossless(x, target)


@CASTS.rule(*COMPARISONS, exact=True)
def compare_without_cast(node: Node, build: Builder) -> Outcome:
    """Integers that are cast without loss only to be compared are compared as they are."""
    casts = [cast for value in node.inputs if (cast := value.sole_producer("Cast")) is not None]
    if not casts or (dtype := casts[0].inputs[0].dtype) not in _COMPARED_TYPES:
        return None
    operands = []
    for value in node.inputs:
        cast = value.producer
        if cast in casts and cast.inputs[0].dtype == dtype and is_lossless(cast.inputs[0], value.dtype):
            operands.append(cast.inputs[0])
        elif value.const is not None and value.const.size == 1 and is_lossless(value, dtype):
            operands.append(build.const(value.array, dtype))
        else:
            return None
    return build.like(node, *operands)


@CASTS.rule("Gather", "GatherElements", exact=True)
def index_without_cast(node: Node, build: Builder) -> Outcome:
    """Gather takes int32 indices as they are."""
    cast = node.inputs[1].sole_producer("Cast")
    if cast is None or (cast.inputs[0].dtype, cast.output.dtype) != (dtypes.INT32, dtypes.INT64):
        return None
    return build.like(node, node.inputs[0], cast.inputs[0])


@CASTS.rule("OneHot", exact=True)
def one_hot_without_cast(node: Node, build: Builder) -> Outcome:
    """OneHot into floats takes int32 indices as they are."""
    indices, depth, values = node.inputs
    cast = indices.sole_producer("Cast")
    if cast is None or (cast.inputs[0].dtype, indices.dtype) != (dtypes.INT32, dtypes.INT64):
        return None
    if values.dtype != dtypes.FLOAT or depth.const is None or not is_lossless(depth, dtypes.INT32):
        return None
    if build.target.has_quirk("one-hot-depth"):
        depth = build.const(depth.array, dtypes.INT32)
    return build.like(node, cast.inputs[0], depth, values)
