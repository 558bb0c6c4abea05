"""Operators spelt out as exporters do, and near misses of them."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from scripts.random_graphs.maker import END, Maker, Tensor, motif, need
from scripts.random_graphs.motifs_movement import permuted


def _about(make: Maker, number: float) -> float:
    return number * make.pick([1.02, 0.99999]) if make.chance(0.1) else number


def _times(make: Maker, x: Tensor, number: float) -> Tensor:
    number = _about(make, number)
    return (
        make.op("Div", x, make.const(1 / number))
        if make.chance(0.4)
        else make.either_order("Mul", x, make.const(number))
    )


def _plus(make: Maker, x: Tensor, number: float) -> Tensor:
    return make.either_order("Add", x, make.const(_about(make, number)))


def _product(make: Maker, x: Tensor, gate: Tensor, number: float) -> Tensor:
    if make.chance(0.4):
        return _times(make, make.either_order("Mul", x, gate), number)
    first, second = (x, gate) if make.chance() else (gate, x)
    return make.either_order("Mul", _times(make, first, number), second)


def _squared(make: Maker, x: Tensor) -> Tensor:
    return make.op("Mul", x, x) if make.chance() else make.op("Pow", x, make.const(2))


def _reduced(make: Maker, op: str, x: Tensor, axes: list[int]) -> Tensor:
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]
    spelt = [make.spelt(axis, x.rank) for axis in axes]
    if make.chance(0.8):
        return make.track(make.with_axes(op, x, spelt), shape)
    return make.track(make.with_axes("Unsqueeze", make.with_axes(op, x, spelt, keepdims=0), axes), shape)


@motif()
def spelt_gelu(make: Maker, x: Tensor) -> Tensor:
    if make.chance():
        gate = make.op("Erf", _times(make, x, math.sqrt(0.5)))
    else:
        cubic = _times(make, make.either_order("Mul", _squared(make, x), x), 0.044715)
        gate = make.op("Tanh", _times(make, make.either_order("Add", x, cubic), math.sqrt(2 / math.pi)))
    return _product(make, x, _plus(make, gate, 1), 0.5)


@motif()
def spelt_gate(make: Maker, x: Tensor) -> Tensor:
    kind = make.pick(["ramp", "swish", "hard", "mish", "softsign", "sigmoid"])
    if kind in ("ramp", "swish"):
        ramp = make.clip(_plus(make, x, 3), 0.0, _about(make, 6.0))
        return _times(make, ramp, 1 / 6) if kind == "ramp" else _product(make, x, ramp, 1 / 6)
    if kind == "softsign":
        return make.op("Div", x, _plus(make, make.op("Abs", x), 1))
    if kind == "sigmoid":
        return make.op("Reciprocal", _plus(make, make.op("Exp", make.op("Neg", x)), 1))
    if kind == "hard":
        return make.either_order("Mul", x, make.op("HardSigmoid", x, alpha=_about(make, 1 / 6)))
    return make.either_order("Mul", x, make.op("Tanh", make.op("Softplus", x)))


@motif()
def spelt_rectifier(make: Maker, x: Tensor) -> Tensor:
    slope = make.const(make.pick([0.1, 0.5, 1.5, -0.2])) if make.chance() else make.weight(x.size(-1))
    if make.chance(0.3):
        return make.either_order("Max", x, make.either_order("Mul", x, slope))
    if make.chance():
        negative = make.either_order("Mul", make.op("Relu", make.op("Neg", x)), slope)
        return make.op(make.pick(["Sub", "Add"]), make.op("Relu", x), negative)
    operands: list[Tensor | str] = [x, make.const(0)]
    test = make.value(make.pick(["Greater", "Less"]), *make.random.sample(operands, 2))
    return make.op("Where", test, *make.random.sample([x, make.either_order("Mul", x, slope)], 2))


@motif(2)
def spelt_normalization(make: Maker, x: Tensor) -> Tensor:
    axes = make.pick([[x.rank - 1], [make.axis(x)], list(range(make.axis(x), x.rank))])
    need(math.prod(x.size(axis) for axis in axes) > 1)
    centered = make.op("Sub", x, _reduced(make, "ReduceMean", x, axes)) if make.chance(0.7) else x
    spread = axes if make.chance(0.9) else axes[-1:]
    root = make.op("Sqrt", _plus(make, _reduced(make, "ReduceMean", _squared(make, centered), spread), 0.05))
    if make.chance():
        y = make.op("Div", centered, root)
    else:
        y = make.either_order("Mul", centered, make.op("Reciprocal", root))
    for op in ("Mul", "Add"):
        if make.chance(0.7):
            axis = make.pick([*axes, make.axis(x)])
            y = make.either_order(op, y, make.weight(x.size(axis), *[1] * (x.rank - 1 - axis)))
    return y


@motif()
def spelt_softmax(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    other = axis if make.chance(0.9) else make.axis(x)
    need(x.size(axis) and x.size(other))
    x = make.op("Tanh", x)
    shifted = make.op("Sub", x, _reduced(make, "ReduceMax", x, [axis]))
    powers = make.op("Exp", shifted)
    total = _reduced(make, "ReduceSum", powers, [other])
    return make.op("Div", powers, total) if make.chance() else make.op("Sub", shifted, make.op("Log", total))


@motif()
def spelt_norm(make: Maker, x: Tensor) -> Tensor:
    axes = [make.axis(x)]
    if make.chance():
        return _reduced(make, "ReduceSum", make.op("Abs", x), axes)
    return make.op("Sqrt", _reduced(make, "ReduceSum", _squared(make, x), axes))


@motif()
def pixel_shuffle(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 4)
    channels, height, width = (x.size(axis) for axis in (1, 2, 3))
    x = make.op(
        "Concat", x, x, make.op("Neg", x), make.op("Tanh", x), axis=1, shape=x.resized(1, 4 * channels)
    )
    split, perm = make.pick([([channels, 2, 2], [0, 1, 4, 2, 5, 3]), ([2, 2, channels], [0, 3, 4, 1, 5, 2])])
    perm = perm if make.chance(0.8) else [0, *make.random.sample(perm[1:], 5)]
    blocks = make.op("Reshape", x, [0, *split, height, width], shape=(x.shape[0], *split, height, width))
    result = (channels, 2 * height, 2 * width)
    return make.op("Reshape", permuted(make, blocks, perm), [0, *result], shape=(x.shape[0], *result))


def _heads(make: Maker, x: Tensor, count: int) -> Tensor:
    packed = make.value("MatMul", x, make.weight(x.size(2), count * 4))
    split = make.op("Reshape", packed, [0, 0, count, 4], shape=(*x.shape[:2], count, 4))
    return permuted(make, split, [0, 2, 1, 3])


def _rotated(make: Maker, x: Tensor) -> Tensor:
    angles = make.numbers.standard_normal((x.size(2), 2))
    angles = np.hstack([angles, angles if make.chance(0.9) else -angles])
    first, second = make.slice(x, 3, 0, 2), make.slice(x, 3, 2, END)
    turned = make.op("Concat", make.value("Neg", second), first, axis=3, shape=x.shape)
    straight = make.either_order("Mul", x, make.const(np.cos(angles)))
    return make.either_order("Add", straight, make.either_order("Mul", turned, make.const(np.sin(angles))))


def _repeated(make: Maker, x: Tensor, axis: int) -> Tensor:
    copies = make.value(
        "Expand", make.with_axes("Unsqueeze", x, [axis]), [2 if at == axis else 1 for at in range(5)]
    )
    return make.op("Reshape", copies, [0, 4, x.size(2), 4], shape=x.resized(1, 4))


def _masked(make: Maker, scores: Tensor) -> Tensor:
    length, lowest = scores.size(2), np.finfo(np.float32).min
    shape = make.pick([(length,), (length, length), (4, 1, length), (1, 1, length, 1)])
    shown = np.tri(length) > 0 if make.chance(0.3) else make.numbers.random(shape) > 0.5
    if make.chance():
        return make.either_order("Add", scores, make.const(np.where(shown, 0, lowest)))
    condition = make.value("Cast", make.const(shown), to=TensorProto.BOOL)
    return make.op("Where", condition, scores, make.const(make.pick([lowest, -1e9, -3])))


@motif(4)
def spelt_attention(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 3 and make.opset >= 14 and x.size(1))
    x, groups = make.op("Tanh", x), make.pick([4, 2])
    query, key, value = _heads(make, x, 4), _heads(make, x, groups), _heads(make, x, groups)
    if make.chance():
        query, key = _rotated(make, query), _rotated(make, key)
    if groups == 2:
        key, value = (_repeated(make, part, make.pick([2, 2, 2, 1])) for part in (key, value))
    query = _times(make, query, 0.7) if make.chance() else query
    scores = make.op("MatMul", query, permuted(make, key, [0, 1, 3, 2]), shape=query.resized(3, x.shape[1]))
    scores = _times(make, scores, 0.5) if make.chance() else scores
    scores = _masked(make, scores) if make.chance() else scores
    weights = make.op("Softmax", scores, axis=make.pick([-1, 3, 3, 2]))
    result = permuted(make, make.op("MatMul", weights, value, shape=query.shape), [0, 2, 1, 3])
    return make.op("Reshape", result, [0, 0, 16], shape=x.resized(2, 16))
