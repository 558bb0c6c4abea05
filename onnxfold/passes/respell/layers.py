"""Respell layers, pools and normalizations."""

from __future__ import annotations

from onnxfold.ir import Node
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.passes.common.affine import as_vector, is_row
from onnxfold.passes.common.patches import conv_of_blocks
from onnxfold.passes.respell.definitions import respells
from onnxfold.rewrite import END, Builder, Outcome


@respells("gemm-matrix-bias")
def give_gemm_a_vector_bias(node: Node, build: Builder) -> Outcome:
    """A Gemm's bias of one row becomes a vector, and any other addend an Add."""
    a, b, bias = node.inputs
    if node.output.shape and is_row(bias, node.output.shape[-1]):
        return build.like(node, a, b, as_vector(bias, build))
    if node.attr("beta") != 1 or build.opset < 11:
        return None
    return build.op("Add", build.like(node, a, b), bias)


@respells("conv-1d-uneven-pads")
def pad_before_conv(node: Node, build: Builder) -> Outcome:
    """A 1-D Conv whose ends are padded unequally gets a Pad."""
    before, after = node.attr("pads")
    padded = build.pad(node.inputs[0], [0, 0, before, 0, 0, after])
    return build.like(node, padded, *node.inputs[1:], pads=[0, 0])


@respells("average-of-padding")
def pad_before_average(node: Node, build: Builder) -> Outcome:
    """An AveragePool that counts its padding gets a Pad."""
    pads = node.attr("pads")
    if node.attr("ceil_mode"):
        return None  # A last window that starts in the padding is dropped, and would then stay.
    half = len(pads) // 2
    padded = build.pad(node.inputs[0], [0, 0, *pads[:half], 0, 0, *pads[half:]])
    return build.like(node, padded, pads=None, count_include_pad=None)


@respells("instance-norm-3d")
def normalize_4d_view(node: Node, build: Builder) -> Outcome:
    """An InstanceNormalization of three dims works on a view of four."""
    return build.squeeze(build.like(node, build.unsqueeze(node.inputs[0], [3]), *node.inputs[1:]), [3])


@respells("space-to-depth")
def merge_blocks_into_conv(node: Node, build: Builder) -> Outcome:
    """A SpaceToDepth goes into the Conv after it, whose window and stride grow by the block."""
    block = node.attr("blocksize")
    if node.attr("mode", "DCR") != "DCR":
        return None
    return conv_of_blocks(node.inputs[0], node.output, block, range(block**2), build)


@respells("gru-last-state")
def slice_last_state(node: Node, build: Builder) -> Outcome:
    """The last state of a forward GRU over whole sequences is the last step of its first result."""
    steps = (node.inputs[0].shape or (0,))[0]
    if node.attr("direction") != "forward" or node.attr("layout") or node.input(4) or not is_nonzero(steps):
        return None
    (y,) = build.like_all(node, *node.inputs, outputs=1)
    last = build.slice(build.squeeze(y, [1]), [-1], [END], [0])
    return {node.outputs[1]: last} | ({node.output: y} if node.output.uses else {})
