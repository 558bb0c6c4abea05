"""The sizes that onnxruntime gives where onnx's inference may give others. They are no facts."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Node
from onnxfold.ir.value_types import Sizes, sizes_of
from onnxfold.ops.accessors import resize_scales, windows
from onnxfold.ops.traits import POOLS

_SAME = ("SAME_UPPER", "SAME_LOWER")


def sizes_at_runtime(node: Node, given: Sizes) -> Sizes:
    """Return the first output's sizes for a first input of `given`; None where there is no dispute."""
    if given is None:
        return None
    if node.op in ("Resize", "Upsample") and (scales := resize_scales(node)) is not None:
        axes = [axis % len(given) for axis in node.attr("axes") or range(len(given))]
        by_axis = dict(zip(axes, scales, strict=False))
        return tuple(
            int(np.float32(size) * np.float32(by_axis[axis])) if size and axis in by_axis else None
            for axis, size in enumerate(given)
        )
    if node.op in POOLS:
        return _pooled(node, given)
    if node.op == "ConvTranspose" and node.attr("auto_pad") in _SAME and not node.attr("output_shape"):
        return _spread(node, given)
    if node.op == "Squeeze" and (listed := node.input(1)) is not None and listed.shape == (0,):
        return tuple([size for size in given if size != 1])  # For onnx, no axis goes.
    return None


def misses_broadcast(node: Node, claimed: Sizes) -> bool:
    """Tell whether onnx took a size of 1 from the first operand, though another may enlarge it."""
    if node.op not in ("Einsum", "PRelu"):
        return False
    pairs = zip(claimed or (), sizes_of(node.output) or (), strict=False)
    return any(claim == 1 and size != 1 for claim, size in pairs)


def floor_mode_pads(node: Node, given: Sizes) -> list[int] | None:
    """Return the pads with which a pool that rounds up takes the same windows when it rounds down."""
    if given is None or node.op not in POOLS or not node.attr("ceil_mode") or node.attr("auto_pad") in _SAME:
        return None
    may_grow = node.op == "MaxPool" or (node.op == "AveragePool" and not node.attr("count_include_pad"))
    befores, afters = [], []
    for size, kernel, window in zip(given[2:], node.attr("kernel_shape"), _static_windows(node), strict=True):
        reach, stride, before, after = window
        if size is None:
            return None
        needed = _steps(size, *window) * stride + reach - size - before
        if needed > after and not (may_grow and needed < kernel):
            return None
        befores.append(before)
        afters.append(max(needed, after))
    return befores + afters


def _pooled(node: Node, given: tuple[int | None, ...]) -> Sizes:
    padding, rounds_up = node.attr("auto_pad"), node.attr("ceil_mode")
    if padding not in _SAME and not rounds_up:
        return None
    sizes: list[int | None] = [None, None]
    for size, kernel, window in zip(given[2:], node.attr("kernel_shape"), _static_windows(node), strict=True):
        reach, stride, before, after = window
        if size is None:
            sizes.append(None)
            continue
        if padding in _SAME:  # It pads as if the kernel were not dilated.
            needed = (size - 1) // stride * stride + kernel - size
            before = int((needed + (padding == "SAME_LOWER")) / 2)
            after = needed - before
        room = size + before + after - reach
        sizes.append(1 + (_steps(size, reach, stride, before, after) if rounds_up else int(room / stride)))
    return tuple(sizes)


def _spread(node: Node, given: tuple[int | None, ...]) -> Sizes:
    """Padding only cuts a ConvTranspose's result, down to the stride's multiple."""
    kernel = (node.inputs[1].shape or ())[2:]
    extras = node.attr("output_padding") or (0,) * len(kernel)
    sizes = [
        min(size * stride, (size - 1) * stride + reach + extra) if size and isinstance(reach, int) else None
        for size, (reach, stride, _, _), extra in zip(given[2:], windows(node, kernel), extras, strict=True)
    ]
    return (None, None, *sizes)


def _static_windows(node: Node) -> list[tuple[int, int, int, int]]:
    return windows(node, node.attr("kernel_shape"))  # type: ignore[return-value]


def _steps(size: int, reach: int, stride: int, before: int, after: int) -> int:
    """Count the strides to the last window. onnxruntime takes none that starts past the end."""
    steps = -((reach - size - before - after) // stride)
    return steps - (steps * stride >= size + before)


def is_plain_signal(node: Node) -> bool:
    """PyTorch gives STFT a real signal without its last axis of 1. onnxruntime takes that; onnx does not."""
    return node.op == "STFT" and node.inputs[0].rank == 2
