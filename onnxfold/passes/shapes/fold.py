"""Replace what symbolic shapes decide: constant results and operands, and operators that change nothing."""

from __future__ import annotations

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.infer.elements import RANGES
from onnxfold.infer.registry import ELEMENTS
from onnxfold.infer.reshape_target import constant_target, expand_factors, with_copies
from onnxfold.infer.shapes_indexing import Cut, listed_cuts
from onnxfold.ir import Dim, Node, Shape, Value, dtypes
from onnxfold.ir.dim import Poly
from onnxfold.ir.dim_bounds import at_least, is_nonzero
from onnxfold.ops.accessors import resize_scales
from onnxfold.rewrite import END, Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "fold-shapes",
    Phase.SIMPLIFY,
    "Turn shape arithmetic into constants, and remove what leaves a tensor as it is, with dynamic dims kept.",
)


@PASS.rule(*ELEMENTS, "Split", "If", keeps_bits=True)
def fold_known_dims(node: Node, build: Builder) -> Outcome:
    """Arithmetic and comparisons on dims that come out the same on every run become constants."""
    if len(node.outputs) == 1 and node.output.symbolic is None:
        return None
    return {
        value: build.const(np.array(found, dtypes.to_numpy(value.dtype)).reshape(value.static_shape or ()))
        for value in node.outputs
        if value.uses and (found := value.symbolic) is not None and not any(type(d) is Poly for d in found)
    } or None


@PASS.rule("If", keeps_bits=True)
def drop_impossible_branch(node: Node, build: Builder) -> Outcome:
    """An If becomes one branch if the other gives shapes with which the model cannot run."""
    dooms = build.context.inference.dooms_the_run
    viable = [branch for branch in node.subgraphs if not dooms(node, branch)]
    if len(viable) != 1 or viable[0].initializers:
        return None
    return dict(zip(node.outputs, build.inline(viable[0], {}, keep_names=True), strict=True))


@PASS.rule("Loop", keeps_bits=True)
def drop_impossible_loop(node: Node, build: Builder) -> Outcome:
    """A Loop whose body cannot run makes no trip, and so returns what it starts with."""
    firsts = node.inputs[2:]
    if not build.context.inference.cannot_run(node.subgraphs[0]):
        return None
    if any(value.uses for value in node.outputs[len(firsts) :]):
        return None
    return {last: first for last, first in zip(node.outputs, firsts, strict=False) if last.uses}


@PASS.rule("Reshape", "Flatten", "Squeeze", "Expand", "Tile", keeps_bits=True)
def remove_same_shape(node: Node, build: Builder) -> Outcome:
    """A Reshape, Flatten, Squeeze, Expand or Tile that gives its input's shape goes."""
    x, result = node.inputs[0], node.output.shape
    if x.shape is None or result is None or len(x.shape) != len(result):
        return None
    if x.shape == result:
        return x
    # The element count leaves one size no choice, unless another is 0.
    kept = [had for had, size in zip(x.shape, result, strict=True) if had == size]
    return x if node.op == "Reshape" and len(kept) == len(result) - 1 and all(map(is_nonzero, kept)) else None


@PASS.rule("Slice", keeps_bits=True)
def remove_whole_slice(node: Node, build: Builder) -> Outcome:
    """A Slice that takes every element, in order, goes."""
    x = node.inputs[0]
    if x.shape is None or x.shape != node.output.shape or (cuts := listed_cuts(node)) is None:
        return None
    in_order = all(x.shape[cut.axis] == 1 or (isinstance(cut.step, int) and cut.step > 0) for cut in cuts)
    return x if in_order else None


@PASS.rule("Pad", keeps_bits=True)
def remove_empty_pad(node: Node, build: Builder) -> Outcome:
    """A Pad of nothing goes."""
    pads = node.attr("pads") if node.version < 11 else known_elements(node.inputs[1])
    return node.inputs[0] if pads is not None and all(pad == 0 for pad in pads) else None


@PASS.rule("Resize", "Upsample", exact=True)
def remove_same_size_resize(node: Node, build: Builder) -> Outcome:
    """A Resize that samples each element at its own place goes."""
    x = node.inputs[0]
    if node.attr("coordinate_transformation_mode") in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        return None
    if (sizes := node.input(3)) is not None and sizes.shape != (0,):
        stretches = node.attr("keep_aspect_ratio_policy", "stretch") == "stretch"
        return x if stretches and x.shape is not None and x.shape == node.output.shape else None
    scales = resize_scales(node)
    return x if scales is not None and all(scale == 1 for scale in scales) else None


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
