"""A pointwise Conv on an enlarged image, as in a feature pyramid, can work on the small one."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.accessors import axis_of, from_front, resize_scales
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.tune.lines import read_window
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass
from onnxfold.tuples import NamedTuple

# These move or extrapolate even an axis that keeps its size.
_SHIFTING_MODES = ("tf_crop_and_resize", "tf_half_pixel_for_nn")

PASS = define_pass(
    "conv-before-resize",
    Phase.TUNE,
    "Compute pointwise Convs before the Resize that enlarges their input, or a part of it.",
    default=False,
)


class _Term(NamedTuple):
    source: Value
    channels: Array  # Those of the Conv's input that come from it.
    resize: Node | None


@PASS.rule("Conv")
def conv_before_resize(node: Node, build: Builder) -> Outcome:
    """A pointwise Conv of a Resize, or of a Concat with some, is a sum of Convs that come before them."""
    x, weight = node.inputs[:2]
    if not all(_is_pointwise(reader) and not index for reader, index in x.uses) or build.opset < 7:
        return None
    concat = x.made_by("Concat")
    parts = concat.inputs if concat is not None and axis_of(concat) == 1 else [x]
    widths = [_channels(part) for part in parts]
    if not all(widths) or sum(widths) != _channels(weight):
        return None
    filters = sum((reader.inputs[1].static_shape or ())[0] for reader, _ in x.uses)
    channels = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
    terms, rest = list[_Term](), list[_Term]()
    for part, taken in zip(parts, channels, strict=True):
        resize = _enlarging(part) if filters <= len(taken) and (part is x or len(part.uses) == 1) else None
        (terms if resize else rest).append(_Term(resize.inputs[0] if resize else part, taken, resize))
    if not terms:
        return None
    if rest:  # Last, so that a runtime can add to the others as it computes this one.
        joined = build.concat([term.source for term in rest], 1)
        terms.append(_Term(joined, np.hstack([term.channels for term in rest]), None))
    results = [_product(node, term, node.input(2) if term is terms[-1] else None, build) for term in terms]
    return reduce(partial(build.op, "Add"), results)


def _product(conv: Node, term: _Term, bias: Value | None, build: Builder) -> Value:
    filters, _, *ones = conv.inputs[1].static_shape or ()
    shape = (filters, len(term.channels), *ones)
    weight = build.derive(lambda array: array[:, term.channels], conv.inputs[1], shape=shape)
    product = build.like(conv, term.source, weight, bias)
    return _resized(product, term.resize, filters, build) if term.resize else product


def _is_pointwise(conv: Node) -> bool:
    window = read_window(conv) if conv.op == "Conv" and not conv.frozen else None
    if window is None or conv.attr("group") != 1 or conv.inputs[1].dtype != dtypes.FLOAT:
        return False
    return {*window.sizes, *window.strides} == {1} and not any(window.pads)


def _channels(value: Value) -> int:
    """Return 0 unless axis 1 has a fixed size."""
    size = value.shape[1] if value.shape is not None and len(value.shape) > 2 else 0
    return size if isinstance(size, int) else 0


def _enlarging(value: Value) -> Node | None:
    """Return the Resize that gives the value, if it treats the channels apart and may enlarge the image."""
    resize = value.made_by("Resize", "Upsample")
    if resize is None or is_quantized(resize) or _channels(resize.inputs[0]) != _channels(value):
        return None
    if resize.attr("coordinate_transformation_mode") in _SHIFTING_MODES:
        return None
    if resize.attr("keep_aspect_ratio_policy") not in (None, "stretch"):
        return None
    axes, scales = _axes(resize), resize_scales(resize)
    if axes is None:
        return None
    if scales is not None:
        is_apart = len(scales) == len(axes) and dict(zip(axes, scales, strict=True)).get(1, 1) == 1
        return resize if is_apart and math.prod(scales) > 1 else None
    before, after = (each.shape[2:] for each in (resize.inputs[0], value) if each.shape)
    shrinks = any(
        isinstance(a, int) and isinstance(b, int) and a > b for a, b in zip(before, after, strict=True)
    )
    return None if resize.input(3) is None or shrinks or before == after else resize


def _axes(resize: Node) -> list[int] | None:
    return from_front(resize.attr("axes") or range(resize.output.rank or 0), resize.output.rank)


def _resized(x: Value, resize: Node, channels: int, build: Builder) -> Value:
    operands, axes = [x, *resize.inputs[1:]], np.array(_axes(resize))
    if resize_scales(resize) is None and 1 in axes:
        others = build.op("Mul", operands[3], (axes != 1).astype(np.int64))
        operands[3] = build.op("Add", others, (axes == 1).astype(np.int64) * channels)
    return build.like(resize, *operands)
