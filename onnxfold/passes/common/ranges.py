"""Bounds on a tensor's elements, proved from the few nodes that lead to it."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.infer.elements import RANGES
from onnxfold.ir import Node, Tensor, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero, upper_bound
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.accessors import clip_bounds
from onnxfold.ops.traits import COPYING, NONNEGATIVE
from onnxfold.tuples import NamedTuple

NUMBERS = dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL}

_DEPTH = 6
SIGNIFICAND_BITS = {dtypes.BFLOAT16: 8, dtypes.FLOAT16: 11, dtypes.FLOAT: 24, dtypes.DOUBLE: 53}


class Range(NamedTuple):
    """Elements lie within the ends or are NaN. `whole` ones are integers, so never NaN or infinite."""

    low: float
    high: float
    whole: bool = False


class Clamp(NamedTuple):
    """`min(max(x, low), high)`, where `low <= high`."""

    x: Value
    low: float
    high: float


def exact_integers(dtype: int) -> Range:
    """Return the run of integers that a type holds without gaps."""
    if dtype in RANGES:
        return Range(*RANGES[dtype], True)
    limit = 2 ** SIGNIFICAND_BITS[dtype]
    return Range(-limit, limit, True)


def holds_exactly(dtype: int, found: Range) -> bool:
    """Tell whether these are integers that the type can hold."""
    limits = exact_integers(dtype)
    return found.whole and limits.low <= found.low and found.high <= limits.high


def range_of(value: Value, depth: int = _DEPTH) -> Range:
    """Return bounds that hold on every run."""
    if value.dtype not in NUMBERS:
        return Range(-math.inf, math.inf)
    is_float = value.dtype in dtypes.FLOATS
    widest = Range(-math.inf, math.inf) if is_float else exact_integers(value.dtype)
    const, node = value.const, value.producer
    if const is not None and const.nbytes <= SMALL_BYTES and const.all_finite:
        return Range(*const.summary, not is_float or const.answer(_is_whole))
    if node is None or node.frozen or not depth or value.dtype == dtypes.BOOL:
        return widest
    found = _from_producer(node, depth - 1)
    if found is None:
        return widest
    # Past these limits integers wrap and floats round.
    return found if holds_exactly(value.dtype, found) or (is_float and not found.whole) else widest


def _is_whole(const: Tensor) -> bool:
    return bool(const.summary.min % 1 == 0 and (const.numpy().astype(np.float64) % 1 == 0).all())


def _from_producer(node: Node, depth: int) -> Range | None:
    op = node.op
    if op in COPYING or (op in ("ReduceMax", "ReduceMin") and _reduces_something(node)):
        return range_of(node.inputs[0], depth)
    if op == "MaxPool" and set(node.attr("dilations", ())) <= {1}:  # Else a window may be empty.
        # Bounds that are not whole apply to floats alone, and so never to the indices.
        return range_of(node.inputs[0], depth)._replace(whole=False)
    if op == "Cast":
        inner = range_of(node.inputs[0], depth)
        return inner if inner.whole else None
    if (clamp := as_clamp(node)) is not None:
        inner = range_of(clamp.x, depth)
        low, high = (min(max(end, clamp.low), clamp.high) for end in inner[:2])
        return Range(low, high, inner.whole and low % 1 == 0 and high % 1 == 0)
    if op == "Mul" and node.inputs[0] is node.inputs[1] and node.output.dtype in dtypes.FLOATS:
        return Range(0, math.inf)
    if op in ("Add", "Sub", "Mul"):
        return _from_arithmetic(node, depth)
    if op in ("ArgMax", "ArgMin") and (shape := node.inputs[0].shape):
        return Range(0, max(upper_bound(shape[node.attr("axis")]) - 1, 0), True)
    if op == "HardSigmoid":
        return Range(0, 1)
    return Range(0, math.inf) if op in NONNEGATIVE and not node.attr("noop_with_empty_axes") else None


def _from_arithmetic(node: Node, depth: int) -> Range | None:
    a, b = (range_of(value, depth // 2) for value in node.inputs)
    if not (a.whole and b.whole):
        return Range(0, math.inf) if node.op != "Sub" and min(a.low, b.low) >= 0 else None
    if node.op == "Mul":
        ends = [p * q for p in a[:2] for q in b[:2]]
    else:
        ends = [a.low + b.low, a.high + b.high] if node.op == "Add" else [a.low - b.high, a.high - b.low]
    return Range(min(ends), max(ends), True)


def _reduces_something(node: Node) -> bool:
    """Over no elements, a maximum is the type's lowest number."""
    shape, axes = node.inputs[0].shape, node.ints("axes", 1)
    if shape is None or axes is None:
        return False
    return all(is_nonzero(shape[axis]) for axis in axes or range(len(shape)))


def as_clamp(node: Node) -> Clamp | None:
    """Read a Relu, a Clip, or a Max or Min with one number."""
    if node.op == "Relu":
        return Clamp(node.inputs[0], 0, math.inf)
    if node.op == "Clip" and (node.version >= 11 or node.inputs[0].dtype == dtypes.FLOAT):
        ends = clip_bounds(node, clip_limit(node.inputs[0].dtype))
        return Clamp(node.inputs[0], *ends) if ends and ends[0] <= ends[1] else None
    if node.op in ("Max", "Min") and len(node.inputs) == 2:
        for x, bound in (node.inputs, node.inputs[::-1]):
            number = bound.scalar
            if number is not None and not math.isnan(number) and (bound.rank or 0) <= (x.rank or 0):
                return Clamp(x, number, math.inf) if node.op == "Max" else Clamp(x, -math.inf, number)
    return None


def clip_limit(dtype: int) -> float:
    """Return the bound that a Clip applies where none is given: it makes infinities finite."""
    if dtype in (dtypes.FLOAT, dtypes.DOUBLE, dtypes.FLOAT16):
        return float(np.finfo(dtypes.to_numpy(dtype)).max)
    return math.inf
