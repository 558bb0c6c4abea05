"""Operators that numpy computes just as onnxruntime does: data movement and exact arithmetic.

A kernel may run much later, while exporting, so whatever could make it fail or disagree is ruled
out when it is chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from onnxfold.ir import Array, Node, Tensor, dtypes

# Takes the arrays of the inputs that are given, and returns the first output.
Kernel = Callable[..., Any]
Chooser = Callable[[Node, Sequence[Tensor], tuple[int, ...]], Kernel | None]

_CHOOSERS: dict[str, Chooser] = {}
_NATIVE_FLOATS = frozenset({dtypes.FLOAT, dtypes.DOUBLE, dtypes.FLOAT16})
_NUMBERS = _NATIVE_FLOATS | dtypes.INTEGERS
_TRUTHS = frozenset({dtypes.BOOL})


def numpy_kernel(node: Node) -> Kernel | None:
    """Return the kernel for a node with constant inputs and one output of known type and shape."""
    choose = _CHOOSERS.get(node.op)
    if choose is None or len(node.outputs) != 1 or (shape := node.output.static_shape) is None:
        return None
    return choose(node, [value.const for value in node.inputs if value.const is not None], shape)


def _chooses(*ops: str) -> Callable[[Chooser], Chooser]:
    def register(chooser: Chooser) -> Chooser:
        _CHOOSERS.update(dict.fromkeys(ops, chooser))
        return chooser

    return register


def _broadcasts_to(inputs: Sequence[Tensor], shape: tuple[int, ...]) -> bool:
    return all(
        len(tensor.shape) <= len(shape)
        and all(a in (1, b) for a, b in zip(tensor.shape[::-1], shape[::-1], strict=False))
        for tensor in inputs
    )


def _elementwise(op: str, function: Callable[..., Any], types: frozenset[int]) -> None:
    def choose(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
        fits = inputs[0].dtype in types and all(tensor.dtype == inputs[0].dtype for tensor in inputs)
        return function if fits and _broadcasts_to(inputs, shape) else None

    _CHOOSERS[op] = choose


for _op, _function, _types in [
    ("Add", np.add, _NUMBERS),
    ("Sub", np.subtract, _NUMBERS),
    ("Mul", np.multiply, _NUMBERS),
    ("Neg", np.negative, _NUMBERS),
    ("Abs", np.abs, _NUMBERS),
    ("Sqrt", np.sqrt, _NATIVE_FLOATS),
    ("Reciprocal", np.reciprocal, _NATIVE_FLOATS),
    ("Floor", np.floor, _NATIVE_FLOATS),
    ("Ceil", np.ceil, _NATIVE_FLOATS),
    ("Round", np.rint, _NATIVE_FLOATS),
    ("Equal", np.equal, _NUMBERS | _TRUTHS),
    ("Less", np.less, _NUMBERS),
    ("LessOrEqual", np.less_equal, _NUMBERS),
    ("Greater", np.greater, _NUMBERS),
    ("GreaterOrEqual", np.greater_equal, _NUMBERS),
    ("Min", lambda *arrays: reduce(np.minimum, arrays), dtypes.INTEGERS),
    ("Max", lambda *arrays: reduce(np.maximum, arrays), dtypes.INTEGERS),
    ("Not", np.logical_not, _TRUTHS),
    ("And", np.logical_and, _TRUTHS),
    ("Or", np.logical_or, _TRUTHS),
    ("Xor", np.logical_xor, _TRUTHS),
]:
    _elementwise(_op, _function, _types)  # type: ignore[arg-type]


def divides_safely(node: Node) -> bool:
    """Tell whether an integer Div or Mod of constants is defined; else it would kill the process."""
    dividend, divisor = node.inputs[0].array, node.inputs[1].array
    if dividend is None or divisor is None or divisor.dtype.kind not in "iu":
        return True
    overflows = (divisor == -1).any() and (dividend == np.iinfo(dividend.dtype).min).any()
    return bool(divisor.all() and not overflows)


@_chooses("Div", "Mod")
def _divide(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    dtype = inputs[0].dtype
    if dtype != inputs[1].dtype or not _broadcasts_to(inputs, shape):
        return None
    if dtype in _NATIVE_FLOATS:
        return np.divide if node.op == "Div" else None
    if dtype not in dtypes.INTEGERS or not divides_safely(node):
        return None
    if node.op == "Mod":
        return None if node.attr("fmod") else np.mod
    return lambda a, b: (a - np.fmod(a, b)) // b  # Truncates towards zero, exactly.


@_chooses("Where")
def _where(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    return np.where if inputs[1].dtype == inputs[2].dtype and _broadcasts_to(inputs, shape) else None


@_chooses("Cast")
def _cast(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    source, target = inputs[0].dtype, node.output.dtype
    if not {source, target} <= _NUMBERS | _TRUTHS:
        return None
    if source in _NATIVE_FLOATS and target in dtypes.INTEGERS:
        limits, (low, high) = np.iinfo(dtypes.to_numpy(target)), inputs[0].summary
        if not limits.min <= low <= high <= limits.max:
            return None  # Undefined, and platforms differ.
    if target == dtypes.FLOAT16 and source == dtypes.DOUBLE:
        return None  # Runtimes differ on whether this rounds once or twice.
    return lambda x: x.astype(dtypes.to_numpy(target))


@_chooses("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    return (lambda x, *_: x.reshape(shape)) if inputs[0].size == np.prod(shape) else None


@_chooses("Shape")
def _shape(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    dims = inputs[0].shape[node.attr("start", 0) : node.attr("end")]
    return lambda _: np.array(dims, np.int64)


@_chooses("Transpose")
def _transpose(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    perm = node.attr("perm")
    valid = perm is None or sorted(perm) == list(range(len(inputs[0].shape)))
    return (lambda x: x.transpose(perm)) if valid else None


@_chooses("Expand")
def _expand(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    return (lambda x, _: np.broadcast_to(x, shape)) if _broadcasts_to(inputs[:1], shape) else None


@_chooses("Tile")
def _tile(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    return np.tile if inputs[1].shape == (len(inputs[0].shape),) else None


@_chooses("ConstantOfShape")
def _fill(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    value = node.attr("value")
    fill = np.zeros(1, np.float32) if value is None else value.numpy()
    return (lambda _: np.broadcast_to(fill.reshape(()), shape)) if fill.size == 1 else None


@_chooses("Concat")
def _concat(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    axis = node.attr("axis")
    if not -len(shape) <= axis < len(shape):
        return None
    axis %= len(shape)
    forms = {(t.dtype, len(t.shape), t.shape[:axis], t.shape[axis + 1 :]) for t in inputs}
    return (lambda *parts: np.concatenate(parts, axis)) if len(forms) == 1 else None


@_chooses("Gather")
def _gather(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    axis, dims, (low, high) = node.attr("axis"), inputs[0].shape, inputs[1].summary
    valid = -len(dims) <= axis < len(dims) and -dims[axis] <= low and high < dims[axis]
    return (lambda x, indices: np.take(x, indices, axis)) if valid else None


@_chooses("Slice")
def _slice(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    dims = inputs[0].shape
    starts, ends = node.ints("starts", 1) or [], node.ints("ends", 2) or []
    axes, steps = node.ints("axes", 3) or range(len(starts)), node.ints("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        return None
    # Backwards, the spec, numpy and onnxruntime each clamp the ends their own way.
    if any(step <= 0 for step in steps) or not all(-len(dims) <= axis < len(dims) for axis in axes):
        return _reversal(dims, starts, ends, axes, steps)
    index = [slice(None)] * len(dims)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        index[axis] = slice(start, end, step)
    return lambda x, *_: x[tuple(index)]


def _reversal(
    dims: tuple[int, ...], starts: list[int], ends: list[int], axes: Sequence[int], steps: list[int]
) -> Kernel | None:
    """Return a kernel for the one backward Slice that exporters write: the flip of a whole axis."""
    if steps != [-1] or starts != [-1] or not -len(dims) <= axes[0] < len(dims) or ends[0] >= -dims[axes[0]]:
        return None
    return lambda x, *_: np.flip(x, axes[0])


@_chooses("Range")
def _range(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    if inputs[0].dtype not in dtypes.INTEGERS:
        return None  # onnxruntime adds the step again and again, which rounds differently.
    return lambda start, _, step: start.reshape(()) + np.arange(shape[0]) * step.reshape(())


@_chooses("ReduceProd", "ReduceSum")
def _reduce_all(node: Node, inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Kernel | None:
    """Sums and products of a few small integers, as shape arithmetic has them."""
    data = inputs[0]
    if data.dtype not in dtypes.INTEGERS or np.prod(shape) != 1 or not 0 < data.size <= 8:
        return None
    function: Callable[[Array], Any] = np.prod if node.op == "ReduceProd" else np.sum
    if abs(function(np.abs(data.numpy().astype(float)))) >= 2**31:
        return None
    return lambda x, *_: function(x).reshape(shape)
