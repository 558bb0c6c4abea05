"""Convs that move along one axis, as those over audio or text do."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import Window, window_of
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.tuples import NamedTuple


class Line(NamedTuple):
    """A Conv on which every spatial axis but `axis` has one element and one tap."""

    conv: Node
    axis: int
    idle: list[int]  # The other spatial axes.
    length: int | None
    filters: int
    channels: int  # Of one group.
    taps: int
    stride: int
    dilation: int
    pads: tuple[int, int]

    @property
    def weight(self) -> Value:
        return self.conv.inputs[1]

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def positions(self) -> int | None:
        """The length of the result."""
        return None if self.length is None else (self.length + sum(self.pads) - self.reach) // self.stride + 1

    @property
    def is_dense(self) -> bool:
        """Whether a float32 matrix product can stand for it. Narrower floats would round before the bias."""
        weight = self.weight.const
        is_plain = self.conv.attr("group") == 1 and self.weight.dtype == dtypes.FLOAT
        return is_plain and weight is not None and weight.all_finite  # The padding times Inf is NaN.


def read_window(conv: Node) -> Window | None:
    """Return None unless the Conv is well formed, and its weights may be respelt."""
    weight = conv.inputs[1]
    if weight.const is None or len(weight.const.shape) < 3 or not weight.const.size:
        return None
    if not can_rewrite(weight) or is_quantized(conv) or (window := _explicit_window(conv)) is None:
        return None
    count = len(window.sizes)
    if (len(window.pads), len(window.strides), len(window.dilations)) != (2 * count, count, count):
        return None
    if min(window.pads) < 0 or min(*window.strides, *window.dilations) < 1:
        return None
    return None if any(window.pads) and conv.attr("auto_pad") == "VALID" else window


def read_line(conv: Node) -> Line | None:
    x, weight = conv.inputs[:2]
    if weight.const is None or (window := read_window(conv)) is None:
        return None
    count = len(window.sizes)
    lengths = x.shape[2:] if x.shape is not None and x.rank == count + 2 else (None,) * count
    pads = list(zip(window.pads[:count], window.pads[count:], strict=True))
    moving = [at for at in range(count) if (lengths[at], window.sizes[at], pads[at]) != (1, 1, (0, 0))]
    if len(moving) > 1:
        return None
    at = moving[0] if moving else count - 1
    length = lengths[at]
    line = Line(
        conv,
        axis=at + 2,
        idle=[other + 2 for other in range(count) if other != at],
        length=length if isinstance(length, int) else None,
        filters=weight.const.shape[0],
        channels=weight.const.shape[1],
        taps=window.sizes[at],
        stride=window.strides[at],
        dilation=window.dilations[at],
        pads=pads[at],
    )
    is_empty = line.positions is not None and (line.positions < 1 or not line.length)
    return None if is_empty else line


def _explicit_window(conv: Node) -> Window | None:
    """Work out the pads of `auto_pad`, unless there are dilations, on which runtimes disagree."""
    mode, sizes = conv.attr("auto_pad"), (conv.inputs[1].static_shape or ())[2:]
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        return window_of(conv)
    ones = (1,) * len(sizes)
    strides, lengths = (
        tuple(conv.attr("strides", ones)),
        (conv.inputs[0].shape or ())[2:] or (None,) * len(sizes),
    )
    if tuple(conv.attr("dilations", ones)) != ones or not len(sizes) == len(strides) == len(lengths):
        return None
    if any(stride > 1 and not isinstance(n, int) for stride, n in zip(strides, lengths, strict=True)):
        return None
    totals = [
        size - 1 - ((length - 1) % stride if isinstance(length, int) else 0)
        for size, stride, length in zip(sizes, strides, lengths, strict=True)
    ]
    before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    after = [total - first for total, first in zip(totals, before, strict=True)]
    return Window(sizes, (*before, *after), strides, ones)
