"""Chains of Relu, Clip, Max and Min."""

from __future__ import annotations

import math

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.algebra.definitions import ARITHMETIC
from onnxfold.passes.common.ranges import as_clamp, clip_limit, range_of
from onnxfold.passes.common.users import is_quantized
from onnxfold.rewrite import Builder, Outcome

CLAMPS = ("Relu", "Clip", "Max", "Min")


@ARITHMETIC.rule(*CLAMPS, exact=True)
def remove_idle_clip(node: Node, build: Builder) -> Outcome:
    """A Relu, Clip, Max or Min whose input always lies within its bounds goes."""
    clamp = as_clamp(node)
    if clamp is None:
        return None
    found = range_of(clamp.x)
    return clamp.x if clamp.low <= found.low and found.high <= clamp.high else None


@ARITHMETIC.rule(*CLAMPS, exact=True)
def merge_clips(node: Node, build: Builder) -> Outcome:
    """Two of Relu, Clip, Max and Min with constant bounds become one."""
    outer = as_clamp(node)
    first = None if outer is None else outer.x.sole_producer(*CLAMPS)
    if outer is None or first is None or is_quantized(first):
        return None
    inner = as_clamp(first)
    if inner is None:
        return None
    low, high = (min(max(end, outer.low), outer.high) for end in inner[1:])
    if (low, high) == outer[1:]:
        return build.like(node, *[inner.x if value is outer.x else value for value in node.inputs])
    return _clip(inner.x, low, high, build)


def _clip(x: Value, low: float, high: float, build: Builder) -> Value | None:
    if not build.has("Clip", x.dtype) or not (math.isfinite(low) and math.isfinite(high)):
        return None
    # A runtime that clips float16 as float32 has other default bounds.
    limit = math.inf if x.dtype == dtypes.FLOAT16 else clip_limit(x.dtype)
    return build.clip(x, None if low == -limit else low, None if high == limit else high)
