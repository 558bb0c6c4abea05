"""Replace what symbolic shapes decide: constant results, and operators that change nothing."""

from __future__ import annotations

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.infer.registry import ELEMENTS
from onnxfold.ir import Node, dtypes
from onnxfold.ir.dim import Poly
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.accessors import resize_scales
from onnxfold.passes.layout.pieces import listed_cuts
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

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
