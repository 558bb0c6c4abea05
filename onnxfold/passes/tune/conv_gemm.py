"""A Conv over few positions as one matrix product, whose weights a runtime packs once for the whole batch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from onnxfold.ir import Array, Node, Value
from onnxfold.passes.tune.lines import Line, read_line
from onnxfold.rewrite import END, Builder, Outcome, Phase, define_pass

_MOST_SLICES = 8  # More taps are gathered, which takes more nodes to begin with.
_MOST_PLACES = 1 << 12  # In a table of indices. A longer one is computed.


@dataclass(frozen=True)
class GemmOptions:
    max_positions: int = field(
        default=32, metadata={"help": "The longest result to rewrite. 0 takes any, and dynamic ones too."}
    )
    pointwise: bool = field(default=False, metadata={"help": "Also take kernels of one tap, at any length."})

    def takes(self, line: Line) -> bool:
        is_short = (line.positions or math.inf) <= (self.max_positions or math.inf)
        return is_short or (self.pointwise and line.taps == 1)


PASS = define_pass(
    "conv-to-gemm",
    Phase.TUNE,
    "Compute short 1-D Convs, such as a DFT over a few frames, as matrix products.",
    default=False,
    options=GemmOptions,
)


@PASS.rule("Conv", exact=True)
def conv_to_gemm(node: Node, build: Builder) -> Outcome:
    """A 1-D Conv becomes a MatMul of its windows, channels last, without the taps that see only padding."""
    line = read_line(node)
    if line is None or not build.context.options(GemmOptions).takes(line) or not line.is_dense:
        return None
    x, taps = _channels_last(line, build), np.arange(line.taps)
    if line.length and line.positions and line.positions * line.taps <= _MOST_PLACES:
        places = np.arange(line.positions)[:, None] * line.stride + taps * line.dilation - line.pads[0]
        taps = taps[((places >= 0) & (places < line.length)).any(0)]
        if not taps.size:
            return None
        windows = _fixed_windows(x, places[:, taps], line.length, line.channels, build)
    elif build.opset >= 11:
        padded = build.pad(x, [0, line.pads[0], 0, 0, line.pads[1], 0]) if any(line.pads) else x
        windows = (_sliced_windows if line.taps <= _MOST_SLICES else _gathered_windows)(padded, line, build)
    else:
        return None
    filters, channels = line.filters, line.channels
    matrix = build.derive(
        lambda weight: weight.reshape(filters, channels, -1)[:, :, taps].T.reshape(-1, filters),
        line.weight,
        shape=(taps.size * channels, filters),
    )
    return _as_result(line, build.op("MatMul", windows, matrix), build)


def _fixed_windows(x: Value, places: Array, length: int, channels: int, build: Builder) -> Value:
    """Stage [batch, positions, taps * channels]. Rows that are always read together are copied as one."""
    positions, taps = places.shape
    if not np.array_equal(places.ravel(), np.arange(length)):
        run = math.gcd(length, taps, *places[:, 0].tolist()) if (np.diff(places) == 1).all() else 1
        x = build.reshape(x, [0, length // run, run * channels]) if run > 1 else x
        x = _rows_at(x, places[:, ::run] // run, length // run, build)
    return build.reshape(x, [0, positions, taps * channels])


def _sliced_windows(x: Value, line: Line, build: Builder) -> Value:
    if line.taps == line.stride == 1:
        return x
    starts = range(0, line.reach, line.dilation)
    shifted = [
        build.slice(x, [start], [start + 1 - line.reach or END], [1], [line.stride]) for start in starts
    ]
    return build.concat(shifted, 2)


def _gathered_windows(x: Value, line: Line, build: Builder) -> Value:
    length = build.op("Gather", build.op("Shape", x), build.const(1))
    end = build.op("Sub", length, build.const(line.reach - 1))
    starts = build.unsqueeze(build.op("Range", build.const(0), end, build.const(line.stride)), [1])
    places = build.op("Add", starts, list(range(0, line.reach, line.dilation)))
    return build.reshape(build.op("Gather", x, places, axis=1), [0, 0, line.taps * line.channels])


def _channels_last(line: Line, build: Builder) -> Value:
    """Stage the Conv's input as [batch, length, channels]."""
    return build.transpose(build.squeeze(line.conv.inputs[0], line.idle), (0, 2, 1))


def _as_result(line: Line, product: Value, build: Builder) -> Value:
    """Stage the Conv's result from [batch, positions, filters] without the bias."""
    if (bias := line.conv.input(2)) is not None:
        product = build.op("Add", product, bias)
    return build.unsqueeze(build.transpose(product, (0, 2, 1)), line.idle)


def _rows_at(x: Value, places: Array, length: int, build: Builder) -> Value:
    """Stage `x[:, places]`, with zeros for the places outside its length."""
    outside = (places < 0) | (places >= length)
    if outside.any():
        x, places = build.pad(x, [0, 0, 0, 0, 1, 0]), np.where(outside, length, places)
    return build.op("Gather", x, places.astype(np.int64), axis=1)
