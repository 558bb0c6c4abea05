"""Channels in whole blocks, so that a runtime can keep images in its blocked layout from Conv to Conv."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.accessors import is_training, resize_scales
from onnxfold.ops.traits import ELEMENTWISE, GLOBAL_POOLS, POOLS
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass
from onnxfold.rewrite.rounding.hazards import Hazard, hazard_of
from onnxfold.rewrite.rounding.margins import Margins

_MOST_NODES = 128
_LARGEST_MULTIPLE = 256


@dataclass(frozen=True)
class ChannelOptions:
    multiple: int = field(default=16, metadata={"help": "The channels in a block, from 2 to 256."})


PASS = define_pass(
    "pad-channels",
    Phase.TUNE,
    "Round up the number of channels between Convs, which takes more weights.",
    default=False,
    options=ChannelOptions,
)


@PASS.rule("Conv")
def pad_channels(node: Node, build: Builder) -> Outcome:
    """A Conv repeats some filters, and the Convs that they reach divide their weights among the copies."""
    multiple, weight = build.context.options(ChannelOptions).multiple, node.inputs[1].const
    if not 2 <= multiple <= _LARGEST_MULTIPLE:
        return f"its option multiple is not from 2 to {_LARGEST_MULTIPLE}"
    if weight is None or weight.dtype != dtypes.FLOAT or len(weight.shape) < 3 or not _mixes(node):
        return None
    if not weight.shape[0] % multiple:
        return None
    region = _Region(weight.shape[0], len(weight.shape))
    return region.widened(-weight.shape[0] % multiple, build) if region.grow(node) else None


@PASS.rule("Conv", exact=True)
def pad_input_channels(node: Node, build: Builder) -> Outcome:
    """A 2-D Conv that still reads an odd number of channels, such as a spectrum's bins, also reads zeros."""
    x, weight = node.inputs[:2]
    multiple, shape = build.context.options(ChannelOptions).multiple, weight.static_shape or ()
    if weight.dtype != dtypes.FLOAT or len(shape) != 4 or not _mixes(node) or is_quantized(node):
        return None
    if not 2 <= multiple <= _LARGEST_MULTIPLE or multiple % 2 or not shape[1] % 2 or shape[1] < multiple:
        return None
    if not can_rewrite(weight):
        return None
    extra = -shape[1] % multiple
    wider = build.derive(
        lambda array: np.pad(array, [(0, 0), (0, extra), (0, 0), (0, 0)]),
        weight,
        shape=(shape[0], shape[1] + extra, *shape[2:]),
    )
    return build.like(node, build.pad(x, [0, 0, 0, 0, 0, extra, 0, 0]), wider, node.input(2))


def _mixes(node: Node) -> bool:
    return node.op == "Conv" and node.attr("group") == 1


def _group_width(conv: Node) -> int | None:
    """The channels that each filter reads."""
    shape = conv.inputs[1].static_shape or ()
    return shape[1] if len(shape) > 1 else None


class _Region:
    """The values that must have the same channels, with the nodes that make or read them.

    Channels of zeros would be simpler, but zero weights make NaN of an infinite input.
    """

    def __init__(self, channels: int, rank: int) -> None:
        self._channels, self._rank = channels, rank
        self._values: dict[Value, None] = {}
        self._operands: dict[Node, list[int]] = {}  # The inputs that have the channels, unless it mixes them.

    def grow(self, root: Node) -> bool:
        """Tell whether Convs make and use up all of the channels."""
        waiting = [root.output]
        for value in waiting:
            if value in self._values:
                continue
            self._values[value] = None
            if value.producer is None or value is not value.producer.output or value.rank != self._rank:
                return False
            if value.dtype not in (dtypes.FLOAT, dtypes.BOOL):  # Divided weights would round too much.
                return False
            if any(_mixes(reader) and index for reader, index in value.uses):
                return False
            for node in (value.producer, *value.users):
                if node in self._operands:
                    continue
                operands = self._channel_operands(node) if node.graph is root.graph else None
                if operands is None or len(self._operands) >= _MOST_NODES:
                    return False
                self._operands[node] = operands
                if not _mixes(node):
                    waiting += [node.output, *(v for i in operands if (v := node.inputs[i]).const is None)]
        reads = [read for value in self._values for read in value.uses]
        if not all(index in self._operands[reader] or _mixes(reader) for reader, index in reads):
            return False
        # The driver sees only the values that leave the region, and a Conv may round anew inside it.
        if any(_mixes(reader) and reader.output in self._values for reader, _ in reads):
            margins = Margins()
            return all(hazard_of(reader, index, margins) is Hazard.NONE for reader, index in reads)
        return True

    def _channel_operands(self, node: Node) -> list[int] | None:
        """Return None unless the node mixes channels, or treats each apart from the others."""
        if len(node.outputs) != 1 or node.frozen or is_quantized(node):
            return None
        given = [index for index, value in enumerate(node.inputs) if value.name]
        if node.op in ("Conv", "BatchNormalization"):
            weights = [node.inputs[index] for index in given[1:]]
            if not all(map(can_rewrite, weights)) or (node.op != "Conv" and is_training(node)):
                return None
            if _mixes(node):
                return []
            is_apart = node.op != "Conv" or (node.attr("group"), 1) == (self._channels, _group_width(node))
            return (
                given if is_apart and all((v.shape or (0,))[0] == self._channels for v in weights) else None
            )
        if node.op in POOLS | GLOBAL_POOLS or (node.op == "Resize" and _keeps_channels(node)):
            return [0]
        if node.op in ELEMENTWISE or node.op == "PRelu":
            sizes = {index: self._size_at_channels(node.inputs[index]) for index in given}
            wide = [index for index in given if sizes[index] != 1]
            is_free = all(node.inputs[i].const is None or can_rewrite(node.inputs[i]) for i in wide)
            return wide if is_free and all(sizes[index] == self._channels for index in wide) else None
        return None

    def _size_at_channels(self, value: Value) -> object:
        if value.shape is None or len(value.shape) > self._rank:
            return None
        return ((1,) * self._rank + tuple(value.shape))[1 - self._rank]

    def widened(self, extra: int, build: Builder) -> dict[Value, Value]:
        sources = np.arange(self._channels + extra) % self._channels
        copies = np.bincount(sources)[sources]

        def repeated(value: Value, axis: int, shared: bool = False) -> Value:
            shape = list(value.static_shape or ())
            shape[axis] = len(sources)

            def compute(array: Array) -> Array:
                array = array.take(sources, axis)
                return array / copies.reshape(-1, *[1] * (array.ndim - 2)) if shared else array

            return build.derive(compute, value, shape=shape)

        new: dict[Value, Value] = {}
        for node in sorted(self._operands, key=lambda node: node.order):
            inputs = [new.get(value, value) for value in node.inputs]
            if _mixes(node):
                if node.inputs[0] in self._values:
                    inputs[1] = repeated(inputs[1], 1, shared=True)
                if node.output in self._values:
                    inputs[1:] = [repeated(value, 0) for value in inputs[1:] if value.name]
            has_filters = node.op in ("Conv", "BatchNormalization")
            for index in self._operands[node]:
                if inputs[index].const is not None:
                    inputs[index] = repeated(inputs[index], 0 if has_filters and index else 1 - self._rank)
            groups = {"group": len(sources)} if node.op == "Conv" and not _mixes(node) else {}
            new[node.output] = build.like(node, *inputs, **groups)
        return {old: value for old, value in new.items() if old not in self._values}


def _keeps_channels(resize: Node) -> bool:
    scales = resize_scales(resize)
    is_plain = (
        not resize.attr("axes") and resize.attr("coordinate_transformation_mode") != "tf_crop_and_resize"
    )
    return is_plain and scales is not None and scales[1:2] == [1] and resize.input(3) is None
