"""Fuse the moves between an image's pixels and its channels."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.infer.shapes_indexing import listed_cuts, reaches_the_end
from onnxfold.ir import Node, Shape, Value, dtypes
from onnxfold.ir.dim_math import exact_div
from onnxfold.passes.common.patches import conv_of_blocks
from onnxfold.passes.fuse.savings import if_smaller
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.passes.fuse.views import View, origins, whole
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass("fuse-pixel-shuffle", Phase.FUSE, "Fuse SpaceToDepth and DepthToSpace.")

_TYPES = (dtypes.FLOAT, dtypes.FLOAT16, dtypes.DOUBLE)
_MODE_SINCE = {"DepthToSpace": 11, "SpaceToDepth": 28}
# How each operator splits `[batch, channels, height, width]` into six axes, and then orders them.
_FORMS = {
    ("DepthToSpace", "DCR"): ("nbbchw", (0, 3, 4, 1, 5, 2)),
    ("DepthToSpace", "CRD"): ("ncbbhw", (0, 1, 4, 2, 5, 3)),
    ("SpaceToDepth", "DCR"): ("nchbwb", (0, 3, 5, 1, 2, 4)),
    ("SpaceToDepth", "CRD"): ("nchbwb", (0, 1, 3, 5, 2, 4)),
}


def _block_size(deep: Shape, wide: Shape) -> int | None:
    area = exact_div(deep[1], wide[1]) if wide[1] != 0 else None
    block = math.isqrt(area) if isinstance(area, int) and area > 1 else 0
    fits = block**2 == area and (deep[0], deep[2] * block, deep[3] * block) == (wide[0], *wide[2:])
    return block if block and fits else None


def _shuffle(build: Builder, x: Value, view: View) -> Value | None:
    """Stage the operator that gives this view of x, if there is one."""
    source = x.shape or ()
    for (op, mode), (split, perm) in _FORMS.items():
        deep, wide = (source, view.shape) if op == "DepthToSpace" else (view.shape, source)
        block = _block_size(deep, wide)
        if block is None or (mode != "DCR" and build.opset < _MODE_SINCE[op]):
            continue
        sizes = {"n": deep[0], "c": wide[1], "h": deep[2], "w": deep[3], "b": block}
        blocks = whole(source).reshaped(tuple(sizes[letter] for letter in split))
        if blocks is not None and blocks.transposed(perm).reshaped(view.shape) == view:
            return build.op(op, x, blocksize=block, mode=None if mode == "DCR" else mode)
    return None


@PASS.rule("Reshape", exact=True)
def fuse_block_shuffle(reshape: Node, build: Builder) -> Outcome:
    """Reshapes and Transposes that move square blocks become DepthToSpace or SpaceToDepth."""
    result, blocks = reshape.output, reshape.inputs[0]
    if (
        result.rank != 4
        or (blocks.rank or 0) < 5
        or result.dtype not in _TYPES
        or not blocks.made_by("Transpose")
    ):
        return None
    for x, view in origins(result, Sizes(assume=False)):
        if x.rank == 4 and (fused := _shuffle(build, x, view)) is not None:
            return if_smaller(result, fused)
    return None


def _phase(value: Value, block: int) -> tuple[Value, tuple[int, int]] | None:
    """Read a value as `x[:, :, row::block, column::block]`."""
    starts: dict[int, int] = {}
    while len(starts) < 2:
        node = value.made_by("Slice")
        shape = node.inputs[0].shape if node else None
        if node is None or shape is None or len(shape) != 4 or (cuts := listed_cuts(node)) is None:
            return None
        for axis, start, end, step in cuts:
            size = shape[axis]
            is_to_end = isinstance(end, int) and (
                end >= size if isinstance(size, int) else reaches_the_end(end)
            )
            if axis < 2 or axis in starts or step != block or not is_to_end:
                return None
            if not isinstance(start, int) or not 0 <= start < block:
                return None
            starts[axis] = start
        value = node.inputs[0]
    return value, (starts[2], starts[3])


@PASS.rule("Concat", exact=True)
def fuse_strided_slices(concat: Node, build: Builder) -> Outcome:
    """Every phase of a strided image, stacked on the channels as in YOLO's Focus, joins the next Conv.

    Without one, it becomes SpaceToDepth.
    """
    block = math.isqrt(len(concat.inputs))
    if block < 2 or block**2 != len(concat.inputs) or concat.attr("axis") not in (1, -3):
        return None
    phases = [phase for value in concat.inputs if (phase := _phase(value, block))]
    order = [row * block + column for _, (row, column) in phases]
    if sorted(order) != list(range(block**2)) or len({x for x, _ in phases}) != 1:
        return None
    # The Concat needs phases of one size, so the block divides height and width.
    x = phases[0][0]
    channels = (x.shape or ())[1]
    if x.dtype not in _TYPES or not isinstance(channels, int):
        return None
    if merged := conv_of_blocks(x, concat.output, block, order, build):
        return merged
    y = build.op("SpaceToDepth", x, blocksize=block)
    if order == sorted(order):
        return if_smaller(concat.output, y)
    indices = np.arange(block**2 * channels).reshape(-1, channels)[order].ravel()
    return if_smaller(concat.output, build.op("Gather", y, indices, axis=1))
