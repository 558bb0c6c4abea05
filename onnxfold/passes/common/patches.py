"""A Conv over an image's blocks, stacked on the channels, is a Conv over the image itself."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxfold.ir import Array, Value
from onnxfold.ops.accessors import window_of
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.rewrite import Builder


def conv_of_blocks(
    image: Value, stacked: Value, block: int, order: Sequence[int], build: Builder
) -> dict[Value, Value] | None:
    """Replace the Conv that reads `stacked`, whose i-th run of channels is a block's pixel `order[i]`."""
    conv = stacked.sole_user("Conv")
    if conv is None or conv.inputs[0] is not stacked or conv.attr("group") != 1 or is_quantized(conv):
        return None
    weight, window = conv.inputs[1], window_of(conv)
    if not can_rewrite(weight) or window is None or window.dilations != (1, 1):
        return None
    outputs, inputs, height, width = weight.static_shape or ()
    shape = (outputs, inputs // block**2, height * block, width * block)

    def spread(array: Array) -> Array:
        pixels = array.reshape(outputs, block**2, -1, height, width)[:, np.argsort(order)]
        return (
            pixels.reshape(outputs, block, block, -1, height, width)
            .transpose(0, 3, 4, 1, 5, 2)
            .reshape(shape)
        )

    pads, strides = ([size * block for size in sizes] for sizes in (window.pads, window.strides))
    operands = image, build.derive(spread, weight, shape=shape), *conv.inputs[2:]
    merged = build.like(conv, *operands, kernel_shape=shape[2:], pads=pads, strides=strides, auto_pad=None)
    return {conv.output: merged}
