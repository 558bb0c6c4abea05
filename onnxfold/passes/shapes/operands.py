"""Give Reshape, Slice and Expand constant operands that mean the same as the computed ones."""

from __future__ import annotations

from onnxfold.infer.elements import RANGES
from onnxfold.infer.reshape_target import constant_target, with_copies
from onnxfold.infer.shapes_indexing import Cut
from onnxfold.ir import Dim, Node, Shape, Value, dtypes
from onnxfold.ir.dim import Poly
from onnxfold.ir.dim_bounds import at_least
from onnxfold.passes.layout.pieces import listed_cuts
from onnxfold.passes.shapes.fold import PASS
from onnxfold.rewrite import END, Builder, Outcome


@PASS.rule("Reshape", keeps_bits=True)
def make_reshape_target_constant(node: Node, build: Builder) -> Outcome:
    """A computed target becomes a constant, with 0 for copied dims and -1 where no other dim can be 0."""
    x, target = node.inputs
    if target.const is not None:
        return None
    constant = constant_target(x.shape, node.output.shape) or _keeping_minus_one(node)
    return None if constant is None else build.like(node, x, constant, allowzero=None)


def _keeping_minus_one(node: Node) -> list[int] | None:
    """Spell the target as it stands, for when the output's shape is not known well enough."""
    x, target = node.inputs
    if target.symbolic is None or node.attributes.get("allowzero"):
        return None
    sizes = with_copies(x.shape, target.symbolic)
    numbers = [size for size in sizes if not isinstance(size, Poly)]
    return numbers if len(numbers) == len(sizes) else None


@PASS.rule("Slice", keeps_bits=True)
def make_slice_bounds_constant(node: Node, build: Builder) -> Outcome:
    """Bounds that are computed from the sliced axis become constants that count from its end."""
    x, *operands = node.inputs
    if x.shape is None or all(value.const is not None or not value.name for value in operands):
        return None
    if (cuts := listed_cuts(node)) is None:
        return None
    steps = [cut.step for cut in cuts if not isinstance(cut.step, Poly) and cut.step > 0]
    if len(steps) < len(cuts):
        return None
    starts = _constant_bounds(cuts, [cut.start for cut in cuts], x.shape, operands[0], build)
    ends = _constant_bounds(cuts, [cut.end for cut in cuts], x.shape, operands[1], build)
    if starts is operands[0] and ends is operands[1]:
        return None
    return build.like(node, x, starts, ends, *operands[2:])


@PASS.rule("Slice", keeps_bits=True)
def end_backward_slice_at_front(node: Node, build: Builder) -> Outcome:
    """A backward Slice to the largest integer, which onnxruntime runs to the front, says so plainly."""
    # Shape inference expects an empty result, and may refuse the model once all bounds are constant.
    steps = None if (given := node.input(4)) is None else given.ints
    if not steps or min(steps) > 0 or (ends := node.inputs[2].ints) is None or len(ends) != len(steps):
        return None
    dtype = node.inputs[2].dtype
    front = RANGES[dtype][0]
    plain = [
        front if step < 0 and end in (2**31 - 1, END) else end for end, step in zip(ends, steps, strict=True)
    ]
    if plain == ends:
        return None
    return build.like(node, *node.inputs[:2], build.const(plain, dtype), *node.inputs[3:])


def _constant_bounds(cuts: list[Cut], bounds: list[Dim], shape: Shape, given: Value, build: Builder) -> Value:
    numbers = [_from_end(bound, shape[cut.axis]) for cut, bound in zip(cuts, bounds, strict=True)]
    if given.const is not None or None in numbers:
        return given
    limit = END if given.dtype == dtypes.INT64 else 2**31 - 1
    return build.const([limit if number == END else number for number in numbers], given.dtype)


def _from_end(bound: Dim, size: Dim) -> int | None:
    if not isinstance(bound, Poly):
        return bound
    if at_least(bound, size):
        return END
    gap = bound - size
    # On an axis shorter than the gap the bound is negative, and would count from the end once more.
    return gap if not isinstance(gap, Poly) and (gap >= -2 or at_least(bound, 0)) else None


@PASS.rule("Expand", keeps_bits=True)
def make_expand_target_constant(node: Node, build: Builder) -> Outcome:
    """A computed target becomes a constant, with 1 for the dims that the input already has."""
    x, target = node.inputs
    if target.const is not None or x.shape is None or node.output.shape is None:
        return None
    sizes = expand_factors(x.shape, node.output.shape)
    numbers = [size for size in sizes if not isinstance(size, Poly)]
    return build.like(node, x, numbers) if len(numbers) == len(sizes) else None


def expand_factors(source: Shape, result: Shape) -> Shape:
    padded = (1,) * (len(result) - len(source)) + source
    return tuple(1 if had == size else size for had, size in zip(padded, result, strict=True))
