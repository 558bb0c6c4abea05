"""Data movement, and the shape arithmetic that steers it."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto, numpy_helper

from scripts.random_graphs.maker import END, Dim, Maker, Tensor, motif, need


def permuted(make: Maker, x: Tensor, perm: list[int]) -> Tensor:
    default = perm == sorted(perm, reverse=True) and make.chance()
    return make.op("Transpose", x, perm=None if default else perm, shape=[x.shape[axis] for axis in perm])


@motif(4)
def transpose(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 2)
    return permuted(make, x, make.random.sample(range(x.rank), x.rank))


@motif(3)
def transposed_and_back(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 2)
    perm = make.random.sample(range(x.rank), x.rank)
    y = make.grow(permuted(make, x, perm))
    need(y.rank == x.rank)
    return permuted(make, y, [perm.index(axis) for axis in range(x.rank)])


@motif(3)
def unit_axes(make: Maker, x: Tensor) -> Tensor:
    units = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    if units and make.chance(0.6):
        axis = make.pick(units)
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        return make.track(make.with_axes("Squeeze", x, [make.spelt(axis, x.rank)]), shape)
    axis = make.pick(range(x.rank + 1))
    shape = (*x.shape[:axis], 1, *x.shape[axis:])
    return make.track(make.with_axes("Unsqueeze", x, [make.spelt(axis, x.rank + 1)]), shape)


def merged(make: Maker, dims: tuple[Dim, ...]) -> Dim:
    sizes = [dim for dim in dims if isinstance(dim, int)]
    return math.prod(sizes) if len(sizes) == len(dims) else dims[0] if len(dims) == 1 else make.fresh("d")


@motif()
def flatten(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    return make.op(
        "Flatten", x, axis=axis, shape=[merged(make, x.shape[:axis]), merged(make, x.shape[axis:])]
    )


def reshaped(make: Maker, x: Tensor, shape: list[Dim], inferred: int | None = None) -> Tensor:
    """Reshape to known dims, spelling some as 0 or -1."""
    allowzero = make.opset >= 14 and make.chance(0.3)
    if inferred is None and make.chance(0.4):
        inferred = make.pick(range(len(shape)))
    if allowzero and inferred is not None:
        make.allows_empty = False  # onnxruntime takes a 0 beside the -1, and the spec forbids it.
    target = [
        -1
        if i == inferred
        else 0
        if not allowzero and x.shape[i : i + 1] == (dim,) and make.chance(0.4)
        else dim
        for i, dim in enumerate(shape)
    ]
    return make.op("Reshape", x, make.shape_of(target), allowzero=1 if allowzero else None, shape=shape)


@motif(4)
def reshape(make: Maker, x: Tensor) -> Tensor:
    axis, dims = make.axis(x), list(x.shape)
    kind = make.pick(["merge", "merge", "split", "split", "swap", "same"])
    if kind == "merge":
        dims[axis : axis + 2] = [merged(make, x.shape[axis : axis + 2])]
        return reshaped(make, x, dims, axis if isinstance(dims[axis], str) else None)
    if kind == "split":
        factor = make.pick([f for f in (1, 2, 3) if x.size(axis) % f == 0])
        dims[axis : axis + 1] = [factor, x.size(axis) // factor]
    elif kind == "swap":
        make.random.shuffle(dims)
    return reshaped(make, x, dims)


@motif(2)
def reshaped_and_back(make: Maker, x: Tensor) -> Tensor:
    y = make.pick([reshape, flatten, unit_axes])(make, x)
    return reshaped(make, make.grow(y, same_shape=True), list(x.shape))


@motif(3)
def cut(make: Maker, x: Tensor) -> Tensor:
    axis, step = make.axis(x), make.pick([1, 1, 1, 1, 2, -1])
    start = make.pick([-1, END, 2] if step < 0 else [0, 0, 1, -2])
    end = make.pick([-END - 1, -100, 0] if step < 0 else [END, END, 100, -1, 2, 3])
    dim = x.shape[axis]
    size: Dim = len(range(dim)[start:end:step]) if isinstance(dim, int) else make.fresh("d")
    need(size != 0)
    return make.track(make.slice(x, make.spelt(axis, x.rank), start, end, step), x.resized(axis, size))


@motif()
def cut_to_a_dim(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 10)
    axis, other = make.axis(x), make.pick(make.tensors)
    bound = make.axis(other)
    size = x.shape[axis] if other.shape[bound] == x.shape[axis] else make.fresh("d")
    return make.op("Slice", x, [0], make.dim(other, bound), [axis], shape=x.resized(axis, size))


@motif(3)
def pieces(make: Maker, x: Tensor) -> Tensor:
    """Take a tensor apart with Split, Slices, Gathers or a sequence, then join or add the pieces."""
    axis = make.axis(x)
    total = x.size(axis)
    need(total >= 2)
    first = make.pick([total // 2, make.pick(range(1, total))])
    sizes, kind = [first, total - first], make.pick(["split", "slices", "gathers", "sequence"])
    if kind == "split":
        lengths = [sizes] if make.opset >= 13 else []
        names = make.raw("Split", x, *lengths, outputs=2, axis=axis, split=None if lengths else sizes)
    elif kind == "slices":
        names = [make.slice(x, axis, 0, first), make.slice(x, axis, first, make.pick([total, END]))]
    elif kind == "gathers":
        names = [
            make.value("Gather", x, list(part), axis=axis) for part in (range(first), range(first, total))
        ]
    else:
        need(make.opset >= 11)
        sequence = make.value("SplitToSequence", x, sizes, axis=axis)
        names = [make.value("SequenceAt", sequence, make.const(i, np.int64)) for i in (0, make.pick([1, -1]))]
    parts = [make.track(name, x.resized(axis, size)) for name, size in zip(names, sizes, strict=True)]
    if sizes[0] == sizes[1] and make.chance(0.3):
        return make.op("Mul", *parts)
    parts = [make.grow(part, same_shape=True) if make.chance(0.3) else part for part in parts]
    order = parts if make.chance(0.7) else parts[::-1]
    return make.op("Concat", *order, axis=make.spelt(axis, x.rank), shape=x.shape)


@motif(2)
def gather(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    size = x.size(axis)
    indices = make.random.sample(
        range(-size if make.opset >= 11 else 0, size), min(size, make.pick([1, 2, 3]))
    )
    parts = [make.value("Gather", x, make.const(index, np.int64), axis=axis) for index in indices]
    tensors = [make.track(name, x.shape[:axis] + x.shape[axis + 1 :]) for name in parts]
    return tensors[0] if len(tensors) == 1 else make.op("Sum", *tensors)


@motif(2)
def concat(make: Maker, x: Tensor) -> Tensor:
    axis, parts = make.axis(x), [x, *[make.similar(x) for _ in range(make.pick([0, 1, 1, 2]))]]
    dim = x.shape[axis]
    size = dim * len(parts) if isinstance(dim, int) else dim if len(parts) == 1 else make.fresh("d")
    if make.opset >= 11 and make.chance(0.2):
        sequence = make.value("SequenceConstruct", *parts)
        return make.op("ConcatFromSequence", sequence, axis=axis, shape=x.resized(axis, size))
    return make.op("Concat", *parts, axis=make.spelt(axis, x.rank), shape=x.resized(axis, size))


@motif(2)
def pad(make: Maker, x: Tensor) -> Tensor:
    first = make.pick([0, 2, 2])
    need(x.rank > first)
    pads = [make.pick([0, 1]) if i % x.rank >= first else 0 for i in range(2 * x.rank)]
    added = [pads[i] + pads[i + x.rank] for i in range(x.rank)]
    shape = [
        d + n if isinstance(d, int) else make.fresh("d") if n else d
        for d, n in zip(x.shape, added, strict=True)
    ]
    mode, fill = make.pick(["constant", "constant", "constant", "edge"]), make.pick([0.0, 0.0, 0.0, -1.5])
    if make.opset < 11:
        return make.op("Pad", x, pads=pads, mode=mode, value=fill, shape=shape)
    return make.op("Pad", x, pads, make.const(fill), mode=mode, shape=shape)


@motif(2)
def expand(make: Maker, x: Tensor) -> Tensor:
    known = [dim for tensor in make.tensors for dim in tensor.shape]
    shape = [make.pick(known) if dim == 1 else dim for dim in x.shape]
    if make.chance(0.3):
        repeats = [new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True)]
        return make.op("Tile", x, make.shape_of(repeats), shape=shape)
    target = [1 if old == new and make.chance(0.3) else new for old, new in zip(x.shape, shape, strict=True)]
    return make.op("Expand", x, make.shape_of(target), shape=shape)


@motif(2)
def filled(make: Maker, x: Tensor) -> Tensor:
    op, fill = make.pick([("Add", 0), ("Mul", 1), ("Add", 1), ("Mul", 0), ("Sub", 0)])
    known = [dim for tensor in make.tensors for dim in tensor.shape]
    shape = [make.pick(known) if dim == 1 else dim for dim in x.shape]
    value = numpy_helper.from_array(np.array([fill], np.float32))
    block = make.op("ConstantOfShape", make.shape_of(shape), value=value, shape=shape)
    return make.op(op, *((x, block) if make.chance() else (block, x)), shape=shape)


@motif(2)
def size_arithmetic(make: Maker, x: Tensor) -> Tensor:
    other = make.pick(make.tensors)
    number = make.dim(x, make.axis(x))
    for _ in range(make.pick([1, 2, 3])):
        op = make.pick(
            ["Add", "Sub", "Mul", "Div"] + ["Mod"] * (make.opset >= 10) + ["Min", "Max"] * (make.opset >= 12)
        )
        constant = op in ("Div", "Mod") or make.chance()
        number = make.value(
            op, number, [make.pick([1, 2, 3, -2])] if constant else make.dim(other, make.axis(other))
        )
    if make.opset >= 11 and make.chance(0.3):
        number = make.value(make.pick(["Equal", "Less", "Greater"]), number, [make.pick([-1, 0, 1, 2])])
    return make.op("Add", x, make.value("Cast", number, to=TensorProto.FLOAT))


@motif()
def positions(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 11 and x.rank)
    length = make.with_axes("Squeeze", make.dim(x, x.rank - 1), [0])
    steps = make.value("Range", make.const(0, np.int64), length, make.const(1, np.int64))
    if make.chance():
        steps = make.value("Add", steps, make.const(make.pick([0, 1]), np.int64))
    elif make.chance():
        return make.op("Gather", x, steps, axis=x.rank - 1)
    return make.op("Add", x, make.value("Cast", steps, to=TensorProto.FLOAT))
