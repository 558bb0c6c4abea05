"""Take shape arithmetic off the operands of Resize and recurrent layers, which can do without."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.ir import Dim, Node, Value
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops.accessors import from_front
from onnxfold.ops.traits import COPYING, RECURRENT
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "simplify-operands",
    Phase.SIMPLIFY,
    "Replace computed sizes with constant scales, and leave out initial states of zeros.",
)

_MAX_VISITS = 32
_STATES = (5, 6)


@PASS.rule("Resize")
def resize_by_scales(node: Node, build: Builder) -> Outcome:
    """A Resize to computed sizes that are fixed multiples of its input's takes constant scales."""
    x, sizes = node.inputs[0], node.input(3)
    if sizes is None or sizes.const is not None or x.shape is None:
        return None
    mapping = node.attr("coordinate_transformation_mode")
    if mapping == "tf_crop_and_resize" or node.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    axes, wanted = from_front(node.attr("axes") or range(len(x.shape)), x.rank), known_elements(sizes)
    if not axes or wanted is None or len(wanted) != len(axes):
        return None
    pairs = [(x.shape[axis], size) for axis, size in zip(axes, wanted, strict=True)]
    # Runtimes multiply sizes in float32, which counts to 2^24. A signal may well be longer.
    if len(x.shape) < 4 and not all(isinstance(size, int) for size in x.shape[1:]):
        return None
    scales = [scale for pair in pairs if (scale := _scale(*pair, mapping == "align_corners")) is not None]
    if len(scales) < len(pairs):
        return None
    if all(isinstance(exact_div(size * 2**24, had), int) for had, size in pairs):
        build.declare_exact()
    elif node.attr("mode") == "nearest" or node.attr("antialias"):
        return None  # A rounded scale could pick another neighbour.
    if not build.target.has_quirk("resize-axes"):
        return build.like(
            node, x, node.inputs[1], np.array(scales, np.float32), keep_aspect_ratio_policy=None
        )
    listed = np.ones(len(x.shape), np.float32)
    listed[axes] = scales
    roi = None if node.attr("axes") else node.inputs[1]
    return build.like(node, x, roi, listed, axes=None, keep_aspect_ratio_policy=None)


def _scale(had: Dim, size: Dim, may_step_up: bool) -> float | None:
    """Return the float32 that gives this size, both in exact arithmetic and in its own."""
    if not (isinstance(had, int) and isinstance(size, int)):
        factor = exact_div(size, had)
        return factor if isinstance(factor, int) and 0 < factor < 2**10 else None
    if not 0 < min(had, size) <= max(had, size) < 2**24:
        return None
    nearest = np.float32(size / had)
    for scale in (nearest, np.nextafter(nearest, np.float32(np.inf)))[: 1 + may_step_up]:
        if math.floor(had * float(scale)) == size == int(np.float32(had) * scale):
            return float(scale)
    return None


@PASS.rule(*sorted(RECURRENT), exact=True)
def drop_zero_states(node: Node, build: Builder) -> Outcome:
    """An initial state of zeros, stored or computed, is left out: that is its default."""
    state = node.input(5)
    is_needed = node.op == "GRU" and state is not None and state.static_shape is not None
    if is_needed and build.target.avoids("gru-without-state"):
        return None  # It folds to a constant, which every runtime takes.
    is_open = state is not None and state.static_shape is None and not _has_default_fill(state)
    if is_open and build.target.avoids("rnn-open-batch"):
        return None
    inputs = [None if i in _STATES and _is_zero(value) else value for i, value in enumerate(node.inputs)]
    return dict(zip(node.outputs, build.like_all(node, *inputs), strict=True)) if None in inputs else None


def _has_default_fill(state: Value) -> bool:
    """tract takes such a state for float64 and refuses it, so there is nothing to lose by leaving it out."""
    fill = state.made_by("ConstantOfShape")
    return fill is not None and not fill.attributes


def _is_zero(state: Value) -> bool:
    waiting = [state]
    for value in waiting:
        if value.const is not None:
            if value.const.uniform != 0:
                return False
            continue
        node = value.made_by(*COPYING, "Cast", "Concat", "ConstantOfShape")
        if node is None or len(waiting) > _MAX_VISITS:
            return False
        if node.op != "ConstantOfShape":
            waiting += node.inputs if node.op == "Concat" else node.inputs[:1]
        elif (fill := node.attr("value")) is not None and fill.uniform != 0:
            return False
    return True
