"""Read what a node does, whichever opset spells it. Each gives None for what is not constant or not valid."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.ir import Dim, Node, Value, dtypes
from onnxfold.ops.traits import ARG_REDUCTIONS, GLOBAL_POOLS, RANDOM, VARIADIC
from onnxfold.tuples import NamedTuple


def from_front(axes: Sequence[int] | None, rank: int | None) -> list[int] | None:
    """Count axes from the front; None where they are unknown, out of range or repeated."""
    if axes is None or (rank is None and any(axis < 0 for axis in axes)):
        return None
    if rank is not None:
        if axes and not (-rank <= min(axes) and max(axes) < rank):
            return None
        axes = [axis % rank for axis in axes]
    return list(axes) if len(set(axes)) == len(axes) else None


def axis_of(node: Node) -> int | None:
    """Return the `axis` attribute, counted from the front of the first input."""
    axes = from_front([node.attr("axis")], node.inputs[0].rank)
    return axes[0] if axes else None


def permutation(transpose: Node) -> list[int] | None:
    """Return a Transpose's `perm`, whose default reverses the axes."""
    perm, rank = transpose.attr("perm"), transpose.inputs[0].rank
    if perm is None:
        return None if rank is None else list(reversed(range(rank)))
    return list(perm) if sorted(perm) == list(range(len(perm))) else None


def given_axes(node: Node) -> list[int] | None:
    """Return the axes of a reduction, Squeeze or Unsqueeze as written; None too if nothing is reduced."""
    axes = node.ints("axes", 1)
    return None if not axes and node.attr("noop_with_empty_axes") else axes


def reduced_axes(node: Node) -> list[int] | None:
    """Return the axes of a reduction, ArgMax, ArgMin or global pool, sorted and from the front, if any."""
    rank = node.inputs[0].rank
    if rank is None or node.op in GLOBAL_POOLS:
        return list(range(2, rank or 0)) or None
    given = [node.attr("axis")] if node.op in ARG_REDUCTIONS else given_axes(node)
    axes = None if given is None else from_front(given or range(rank), rank)
    return sorted(axes) if axes else None


def clip_bounds(clip: Node, absent: float) -> tuple[float, float] | None:
    """Return a Clip's lower and upper bound, with `-absent` and `absent` for those that it leaves out."""
    if clip.version < 11:
        return clip.attributes.get("min", -absent), clip.attributes.get("max", absent)
    low, high = (end if (v := clip.input(i)) is None else v.scalar for i, end in ((1, -absent), (2, absent)))
    return None if low is None or high is None else (low, high)


def pad_amounts(pad: Node) -> list[int] | None:
    """Return what a Pad adds before each axis of its input, and then after each."""
    amounts, rank = pad.ints("pads", 1), pad.inputs[0].rank
    if amounts is None or pad.input(3) is None:
        return amounts
    axes = from_front(pad.inputs[3].ints, rank)
    if axes is None or rank is None or len(amounts) != 2 * len(axes):
        return None
    places = dict(zip([*axes, *[axis + rank for axis in axes]], amounts, strict=True))
    return [places.get(place, 0) for place in range(2 * rank)]


def pad_fill(pad: Node) -> float | None:
    """Return the one number that a Pad fills with."""
    given = pad.input(2)
    return None if pad.attr("mode") != "constant" else pad.attr("value", 0) if given is None else given.scalar


def broadcasts(node: Node) -> bool:
    """Tell whether an elementwise node broadcasts at its opset."""
    return node.op not in VARIADIC or node.version >= 8


class Window(NamedTuple):
    """Which inputs a Conv reads along each spatial axis."""

    sizes: tuple[int, ...]
    pads: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


def window_of(conv: Node) -> Window | None:
    sizes = (conv.inputs[1].static_shape or ())[2:]
    ones = (1,) * len(sizes)
    strides, dilations = conv.attr("strides", ones), conv.attr("dilations", ones)
    if conv.attr("auto_pad") not in ("NOTSET", "VALID"):
        return None
    return Window(sizes, conv.attr("pads", (0,) * 2 * len(sizes)), strides, dilations)


def is_padded(node: Node) -> bool:
    """Tell whether a Conv or a pool may read beyond its input's edge."""
    if node.attr("auto_pad") in ("NOTSET", "VALID"):
        return any(node.attr("pads", ())) or bool(node.attr("ceil_mode"))
    window = node.attr("kernel_shape") or (node.inputs[1].shape or (0, 0, 0))[2:]
    return any(size != 1 for size in window)


def resize_scales(node: Node) -> list[float] | None:
    """Return the scales of a Resize or Upsample, if it has any and they are constant."""
    given = node.input(2 if node.op == "Resize" and node.version > 10 else 1)
    scales = node.attr("scales") if given is None else given.array
    return None if scales is None else [float(scale) for scale in scales] or None


def is_filled_with_nonzero(value: Value) -> bool:
    """Tell whether a ConstantOfShape or an Expand repeats one number other than 0."""
    node = value.made_by("ConstantOfShape", "Expand")
    if node is None:
        return False
    fill = node.inputs[0].const if node.op == "Expand" else node.attr("value")
    return fill is not None and fill.dtype != dtypes.STRING and fill.uniform not in (None, 0)


def output_channels(layer: Node) -> int | None:
    """Return the size of axis 1 of a Conv's, ConvTranspose's or Gemm's result, from its weights."""
    shape = layer.inputs[1].static_shape
    if shape is None or len(shape) < 2:
        return None
    if layer.op == "Gemm" and layer.version >= 29 and layer.output.rank != 2:
        return None  # It now takes any rank, and then its columns are not axis 1.
    if layer.op == "ConvTranspose":
        return int(shape[1] * layer.attr("group"))
    return shape[0 if layer.op == "Conv" or layer.attr("transB") else 1]


def is_training(bn: Node) -> bool:
    """Tell whether a BatchNormalization uses the batch's statistics. Before opset 14, its outputs say so."""
    return bool(bn.attr("training_mode", 0)) or any(value.name for value in bn.outputs[1:])


def is_inference_dropout(node: Node) -> bool:
    """Tell whether a Dropout provably drops nothing."""
    training, ratio = node.input(2), node.input(1)
    return training is None or training.scalar is False or (ratio is not None and ratio.scalar == 0)


def is_pure(node: Node) -> bool:
    """Tell whether the same inputs provably give the same outputs. An unknown operator may draw or count."""
    if node.subgraphs and not all(is_pure(inner) for body in node.subgraphs for inner in body):
        return False
    if node.op == "Dropout":
        return is_inference_dropout(node)
    return node.operator.schema is not None and node.op not in RANDOM


def second_operand(node: Node) -> Value:
    """Return a product's weights or a sum's other term: a QLinear operator has a scale and zero between."""
    return node.inputs[3 if node.operator.name.startswith("QLinear") else 1]


def windows(node: Node, kernel: Sequence[Dim]) -> list[tuple[Dim, int, int, int]]:
    """Return the reach, the stride and the two pads of the window on each spatial axis."""
    count = len(kernel)
    pads = node.attr("pads") if node.attr("auto_pad", "NOTSET") in ("NOTSET", "") else None
    pads = pads or (0,) * (2 * count)
    dilations, strides = node.attr("dilations") or (1,) * count, node.attr("strides") or (1,) * count
    reaches = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(reaches, strides, pads[:count], pads[count:], strict=True))
