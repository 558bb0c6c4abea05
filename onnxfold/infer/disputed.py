"""The sizes that onnxruntime gives where onnx's inference may round otherwise. They are no facts."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Node
from onnxfold.ir.value_types import Sizes
from onnxfold.ops.accessors import resize_scales, windows
from onnxfold.ops.traits import POOLS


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
    if _rounds_up(node, given):
        pairs = zip(given[2:], _static_windows(node), strict=True)
        return (None, None, *[None if size is None else _steps(size, *window) + 1 for size, window in pairs])
    return None


def floor_mode_pads(node: Node, given: Sizes) -> list[int] | None:
    """Return the pads with which a pool that rounds up takes the same windows when it rounds down."""
    if given is None or not _rounds_up(node, given):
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


def _rounds_up(node: Node, given: tuple[int | None, ...]) -> bool:
    if node.op not in POOLS or not node.attr("ceil_mode"):
        return False
    return node.attr("auto_pad") == "NOTSET" and len(node.attr("kernel_shape")) == len(given) - 2


def _static_windows(node: Node) -> list[tuple[int, int, int, int]]:
    return windows(node, node.attr("kernel_shape"))  # type: ignore[return-value]


def _steps(size: int, reach: int, stride: int, before: int, after: int) -> int:
    """Count the strides to the last window. onnxruntime takes none that starts past the end."""
    steps = -((reach - size - before - after) // stride)
    return steps - (steps * stride >= size + before)
