"""Cuts and joins that meet, attention's shapes, and chains of linear layers."""

from __future__ import annotations

import numpy as np

from scripts.random_graphs.maker import END, Maker, Tensor, motif, need
from scripts.random_graphs.motifs_movement import permuted, reshaped


def split(make: Maker, x: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    if make.opset < 13:
        names = make.raw("Split", x, outputs=len(sizes), axis=axis, split=sizes)
    else:
        names = make.raw("Split", x, sizes, outputs=len(sizes), axis=make.spelt(axis, x.rank))
    return [make.track(name, x.resized(axis, size)) for name, size in zip(names, sizes, strict=True)]


def joined(make: Maker, parts: list[Tensor], axis: int) -> Tensor:
    shape = parts[0].resized(axis, sum(part.size(axis) for part in parts))
    return make.op("Concat", *parts, axis=make.spelt(axis, len(shape)), shape=shape)


def sliced(make: Maker, x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
    size = len(range(x.size(axis))[start:end:step])
    need(size)
    return make.track(make.slice(x, axis, start, end, step), x.resized(axis, size))


def unsqueezed(make: Maker, x: Tensor, axis: int) -> Tensor:
    return make.track(make.with_axes("Unsqueeze", x, [axis]), (*x.shape[:axis], 1, *x.shape[axis:]))


def squeezed(make: Maker, x: Tensor, axis: int) -> Tensor:
    return make.track(make.with_axes("Squeeze", x, [axis]), x.shape[:axis] + x.shape[axis + 1 :])


def swapped(make: Maker, x: Tensor) -> Tensor:
    return permuted(make, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


@motif(2)
def cut_twice(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    if make.chance():
        x = joined(make, [x, make.op("Sin", x)], axis)
        x = joined(make, [make.op("Tanh", x), x], axis) if make.chance(0.3) else x
    gathers = make.chance(0.3)
    for _ in range(2):
        if gathers:
            indices = [make.pick(range(x.size(axis))) for _ in range(make.pick([1, 2, 3]))]
            x = make.op("Gather", x, indices, axis=axis, shape=x.resized(axis, len(indices)))
        elif make.chance(0.4) and x.size(axis) > 1:
            first = make.pick([1, x.size(axis) // 2])
            x = make.pick(split(make, x, axis, [first, x.size(axis) - first]))
        else:
            x = sliced(make, x, axis, make.pick([0, 1, -2]), make.pick([2, -1, END]), make.pick([1, 1, 2]))
    return x


@motif()
def tiles_with_a_common_cut(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 2 and make.opset >= 10)
    axis, other = make.random.sample(range(x.rank), 2)
    half = x.size(axis) // 2
    need(half and x.size(other) > 1)
    shape = Tensor("", x.resized(axis, half)).resized(other, x.size(other) - 1)
    starts = [[0, 1], [make.pick([half, half, x.size(axis) - half]), 1]]
    tiles = [make.op("Slice", x, s, [s[0] + half, END], [axis, other], shape=shape) for s in starts]
    return make.op("Sub", *[make.op("Abs", tile) for tile in tiles])


@motif()
def trimmed_copies(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 10)
    axis = make.axis(x)
    names = []
    for divisor in (2, 3):
        end = make.value("Div", make.dim(x, make.axis(x)), [divisor])
        names.append(make.value("Tanh", make.value("Slice", x, [0], end, [axis])))
    return make.track(make.value("Concat", *names, x, axis=axis), x.resized(axis, make.fresh("d")))


@motif(2)
def pieces_treated_alike(make: Maker, x: Tensor) -> Tensor:
    axis, count = make.axis(x), make.pick([2, 3])
    size = x.size(axis) // count
    need(size and x.size(axis) == size * count)
    parts = split(make, x, axis, [size] * count)
    kind = make.pick(["heads", "unbind", "norm", "stack"])
    if kind == "heads":
        factor = make.pick([f for f in (1, 2, 3) if size % f == 0])
        parts = [
            reshaped(make, p, [*p.shape[:axis], factor, size // factor, *p.shape[axis + 1 :]]) for p in parts
        ]
    elif kind == "unbind":
        need(size == 1 and x.rank > 1)
        parts = [squeezed(make, part, axis) for part in parts]
    elif kind == "norm":
        along = make.axis(x)
        means = [make.with_axes("ReduceMean", part, [along]) for part in parts]
        parts = [make.op("Tanh", make.op("Sub", part, mean)) for part, mean in zip(parts, means, strict=True)]
        parts = [make.op("Mul", part, make.weight(part.size(-1))) for part in parts]
    else:
        new = make.pick(range(x.rank + 1))
        return joined(make, [unsqueezed(make, part, new) for part in parts[::-1]], new)
    return make.op("Sub", parts[0], make.op("Mul", parts[1], parts[-1]))


def rotated(make: Maker, x: Tensor, cosines: Tensor | str, sines: Tensor | str, pairs: bool) -> Tensor:
    last, half = x.rank - 1, x.size(-1) // 2
    if pairs:
        parts = [make.op("Neg", sliced(make, x, last, 1, END, 2)), sliced(make, x, last, 0, END, 2)]
        stack = joined(make, [unsqueezed(make, part, x.rank) for part in parts], x.rank)
        turned = reshaped(make, stack, list(x.shape))
    else:
        parts = [make.op("Neg", sliced(make, x, last, half, END)), sliced(make, x, last, 0, half)]
        turned = joined(make, parts if make.chance(0.8) else parts[::-1], last)
    return make.op("Add", make.either_order("Mul", x, cosines), make.either_order("Mul", turned, sines))


def repeated(make: Maker, x: Tensor, axis: int, copies: int) -> Tensor:
    new = axis + make.chance(0.8)
    spread = unsqueezed(make, x, new)
    factors = [copies if index == new else 1 for index in range(spread.rank)]
    wide = make.op(make.pick(["Expand", "Tile"]), spread, factors, shape=spread.resized(new, copies))
    return reshaped(make, wide, list(x.resized(axis, x.size(axis) * copies)))


@motif(2)
def grouped_rotary_scores(make: Maker, x: Tensor) -> Tensor:
    need(x.rank in (2, 3))
    heads, width, pairs = make.pick([1, 2]), 4, make.chance(0.25)
    wide = make.op(
        "MatMul", x, make.weight(x.size(-1), 3 * heads * width), shape=x.resized(-1, 3 * heads * width)
    )
    axis = x.rank - 2
    both = reshaped(make, wide, [*x.shape[:-1], 3 * heads, width])
    both = permuted(make, both, [*range(axis), axis + 1, axis, axis + 2])
    cosines, sines = make.weight(width), make.weight(width)
    if make.chance(0.7):
        angles = make.value("Mul", make.value("Cast", "flag", to=1), sines)
        cosines, sines = make.value("Cos", angles), make.value("Sin", angles)
    layers = []
    for source in (both, make.op("Tanh", both))[: make.pick([1, 2, 2])]:
        pieces = split(make, source, axis, [2 * heads, heads])
        queries, keys = (rotated(make, piece, cosines, sines, pairs) for piece in pieces)
        keys = swapped(make, repeated(make, keys, axis, 2))
        scores = make.op("MatMul", queries, keys, shape=queries.resized(-1, x.shape[-2]))
        layers.append(make.op("Tanh", make.op("Mul", scores, make.const(make.pick([0.125, 0.3, -0.5])))))
    return make.op("Add", layers[0], layers[-1])


@motif()
def rows_and_back_into_heads(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 3)
    rows = reshaped(make, x, [make.fresh("d"), x.size(2)], 0)
    wide = make.op("Gemm", rows, make.weight(x.size(2), 6), make.weight(6), shape=(rows.shape[0], 6))
    return reshaped(make, reshaped(make, wide, [*x.shape[:2], 6]), [*x.shape[:2], 2, 3])


@motif()
def linear_layers(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 3)
    for _ in range(make.pick([3, 6])):
        product = make.op("MatMul", x, make.weight(x.size(-1), x.size(-1)))
        y = make.either_order("Add", product, make.weight(x.size(-1)) if make.chance(0.7) else x)
        x = make.op("Tanh", make.grow(y, same_shape=True) if make.chance(0.3) else y)
    return x


@motif()
def transposed_product(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 2)
    other = swapped(make, make.op("Sin", make.similar(x)))
    square = (x.shape[0], x.shape[0])
    if make.opset >= 12 and make.chance(0.4):
        return swapped(make, make.op("Einsum", x, other, equation="ij,jk->ik", shape=square))
    return swapped(make, make.op("MatMul", x, other, shape=square))


@motif()
def reduced_or_padded_and_unsqueezed(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    need(x.rank >= 2 and x.size(axis) and make.opset >= 11)
    if make.chance():
        name = make.with_axes("ReduceSum", x, [axis], keepdims=0)
        y = make.track(name, x.shape[:axis] + x.shape[axis + 1 :])
    else:
        x = reshaped(make, unsqueezed(make, x, 0), [1, 1, *x.shape])
        pads = np.zeros((2, x.rank), int)
        pads[:, axis + 2] = 1, 2
        y = make.op("Pad", x, pads.ravel().tolist(), shape=x.resized(axis + 2, x.size(axis + 2) + 3))
    return unsqueezed(make, y, axis if make.chance(0.7) else 0)
