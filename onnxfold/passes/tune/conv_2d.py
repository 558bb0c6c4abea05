"""A 1-D Conv as one over an image of one row, since runtimes keep their best kernels for images."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxfold.ir import Node
from onnxfold.passes.tune.lines import read_line
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass


@dataclass(frozen=True)
class RowOptions:
    min_taps: int = field(default=1, metadata={"help": "The shortest kernel to rewrite."})


PASS = define_pass(
    "conv-to-2d", Phase.TUNE, "Compute 1-D Convs as 2-D Convs of height 1.", default=False, options=RowOptions
)


@PASS.rule("Conv", exact=True)
def conv_to_row(node: Node, build: Builder) -> Outcome:
    """A 1-D Conv, or a 2-D Conv down a single column, runs along a single row."""
    line = read_line(node)
    if line is None or line.idle == [2] or line.taps < build.context.options(RowOptions).min_taps:
        return None
    shape = (line.filters, line.channels, 1, line.taps)
    row = build.like(
        node,
        build.unsqueeze(build.squeeze(node.inputs[0], line.idle), [2]),
        build.derive(lambda weight: weight.reshape(shape), line.weight, shape=shape),
        node.input(2),
        auto_pad=None,
        kernel_shape=[1, line.taps],
        strides=[1, line.stride],
        dilations=[1, line.dilation],
        pads=[0, line.pads[0], 0, line.pads[1]],
    )
    return build.unsqueeze(build.squeeze(row, [2]), line.idle)
