"""Elementwise arithmetic, layers and their usual neighbours."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from scripts.random_graphs.maker import Dim, Maker, Tensor, motif, need


def operand(make: Maker, x: Tensor, nonzero: bool = False) -> str:
    """Return a constant that broadcasts into `x`: a scalar, a vector along one axis, or a neutral one."""
    shape = [1] * make.pick(range(x.rank + 1))
    if shape and make.chance(0.7):
        axis = make.pick(range(-len(shape), 0))
        shape[axis] = dim if isinstance(dim := x.shape[axis], int) else 1
    if make.chance(0.3):
        numbers = [1, 1, -1, 2, 0.5, 6, 0.99999] + ([] if nonzero else [0, 0, 1e-6])
        return make.const(np.full(shape, make.pick(numbers)))
    values = make.numbers.uniform(0.4, 2, shape)
    return make.const(values if make.chance() else values * make.numbers.choice([-1, 1], shape))


@motif(8)
def constant_arithmetic(make: Maker, x: Tensor) -> Tensor:
    op = make.pick(["Add", "Mul", "Mul", "Sub", "Div"])
    if op == "Div":
        return make.op(op, x, operand(make, x, nonzero=True))
    return make.either_order(op, x, operand(make, x))


@motif(4)
def binary(make: Maker, x: Tensor) -> Tensor:
    return make.either_order(make.pick(["Add", "Add", "Sub", "Mul", "Max", "Min", "Sum"]), x, make.similar(x))


@motif(4)
def unary(make: Maker, x: Tensor) -> Tensor:
    ops = [
        "Relu",
        "Relu",
        "Neg",
        "Abs",
        "Sigmoid",
        "Tanh",
        "Identity",
        "Dropout",
        "Erf",
        "LeakyRelu",
        "HardSigmoid",
    ]
    return make.op(make.pick(ops), x)


@motif(2)
def bound(make: Maker, x: Tensor) -> Tensor:
    if make.chance(0.3):
        return make.either_order(make.pick(["Min", "Max"]), x, make.const(make.pick([-1.0, 0.0, 0.5, 6.0])))
    return make.clip(x, make.pick([None, -1.0, 0.0, 1e-6, 0.25]), make.pick([None, -0.5, 0.5, 0.99999, 6.0]))


@motif()
def casts(make: Maker, x: Tensor) -> Tensor:
    kinds = [TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL]
    name = x.name
    for _ in range(make.pick([1, 1, 2, 3])):
        name = make.value("Cast", name, to=make.pick(kinds))
    return make.op("Cast", name, to=TensorProto.FLOAT, shape=x.shape)


@motif(2)
def select(make: Maker, x: Tensor) -> Tensor:
    tests = ["Greater", "Less"] + ["GreaterOrEqual", "LessOrEqual"] * (make.opset >= 12)
    truth = make.value(make.pick(tests), x, make.const(make.pick([0.0, 0.3])))
    for _ in range(make.pick([0, 0, 1, 2])):
        truth = make.value("Not", truth)
    if make.chance(0.3):
        other = make.const(make.chance(), bool) if make.chance() else truth
        truth = make.value(make.pick(["And", "Or", "Xor"]), truth, other)
    sides: list[Tensor | str] = [x, make.pick([make.similar(x).name, operand(make, x)])]
    make.random.shuffle(sides)
    return make.op("Where", truth, *sides, shape=x.shape)


@motif(2)
def batchnorm(make: Maker, x: Tensor) -> Tensor:
    channels = x.size(1)
    variance = make.const(make.numbers.uniform(0.3, 2, channels))
    parameters = [make.weight(channels) for _ in range(3)]
    return make.op("BatchNormalization", x, *parameters, variance, epsilon=make.pick([None, 1e-3, 0.3]))


def windowed(make: Maker, x: Tensor, kernel: int, pad: int, stride: int) -> list[Dim]:
    if kernel == 2 * pad + 1 and stride == 1:
        return list(x.shape[2:])
    need(all(isinstance(dim, str) or dim + 2 * pad >= kernel for dim in x.shape[2:]))
    return [
        make.fresh("d") if isinstance(d, str) else (d + 2 * pad - kernel) // stride + 1 for d in x.shape[2:]
    ]


@motif(5)
def conv(make: Maker, x: Tensor) -> Tensor:
    need(3 <= x.rank <= 5)
    channels, spatial = x.size(1), x.rank - 2
    group = make.pick([1, 1, 1, *[g for g in (2, channels) if channels % g == 0]])
    filters = make.pick([channels, group * make.pick([1, 2, 3])])
    kernel, pad = make.pick([(1, 0), (1, 0), (3, 1), (3, 1), (3, 0), (2, 1), (1, 1)])
    stride = make.pick([1, 1, 1, 2])
    bias = [make.weight(filters)] if make.chance() else []
    padding = {"pads": [pad] * 2 * spatial}
    if make.chance(0.2):
        weights = make.weight(channels, filters // group, *[kernel] * spatial, scale=0.3)
        shape = [x.shape[0], filters, *[make.fresh("d") for _ in range(spatial)]]
        return make.op(
            "ConvTranspose", x, weights, *bias, group=group, strides=[stride] * spatial, shape=shape
        )
    weights = make.weight(filters, channels // group, *[kernel] * spatial, scale=0.3)
    shape = [x.shape[0], filters, *windowed(make, x, kernel, pad, stride)]
    same = kernel == 2 * pad + 1 and make.chance(0.2)
    attributes = {"auto_pad": "SAME_UPPER"} if same else padding
    return make.op(
        "Conv", x, weights, *bias, group=group, strides=[stride] * spatial, shape=shape, **attributes
    )


@motif()
def parallel_layers(make: Maker, x: Tensor) -> Tensor:
    layer = make.pick([conv, dense])
    a, b = layer(make, x), layer(make, x)
    need(a.shape == b.shape)
    return make.op(make.pick(["Add", "Add", "Mul"]), a, b)


@motif(2)
def pool(make: Maker, x: Tensor) -> Tensor:
    need(3 <= x.rank <= 5)
    spatial = x.rank - 2
    if make.chance(0.25):
        return make.op(
            make.pick(["GlobalAveragePool", "GlobalMaxPool"]), x, shape=[*x.shape[:2], *[1] * spatial]
        )
    op, (kernel, pad) = make.pick(["MaxPool", "AveragePool"]), make.pick([(1, 0), (2, 0), (3, 1), (3, 0)])
    stride = make.pick([1, 2])
    return make.op(
        op,
        x,
        kernel_shape=[kernel] * spatial,
        pads=[pad] * 2 * spatial,
        strides=[stride] * spatial,
        count_include_pad=make.pick([0, 1]) if op == "AveragePool" else None,
        shape=[*x.shape[:2], *windowed(make, x, kernel, pad, stride)],
    )


@motif(5)
def dense(make: Maker, x: Tensor) -> Tensor:
    rows, columns = x.size(-1), make.pick([x.size(-1), 4, 6])
    shape = x.resized(-1, columns)
    if x.rank == 2 and make.chance():
        flipped = make.pick([0, 1])
        weights = make.weight(*[rows, columns][:: -1 if flipped else 1])
        bias = make.weight(*make.pick([(columns,), (1, columns), (1,)]))
        inputs = [weights] if make.opset >= 11 and make.chance(0.3) else [weights, bias]
        scales = {"alpha": make.pick([1.0, 0.5]), "beta": make.pick([1.0, 0.25])}
        return make.op("Gemm", x, *inputs, transB=flipped, shape=shape, **scales)
    y = make.op("MatMul", x, make.weight(rows, columns), shape=shape)
    return make.either_order("Add", y, make.weight(columns)) if make.chance(0.6) else y


@motif()
def self_product(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 2)
    perm = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    flipped = make.op("Transpose", make.similar(x), perm=perm, shape=[x.shape[axis] for axis in perm])
    return make.op("MatMul", x, flipped, shape=x.resized(-1, x.shape[-2]))


@motif(2)
def reduction(make: Maker, x: Tensor) -> Tensor:
    axes = sorted({make.axis(x), make.axis(x)} if make.chance(0.3) else {make.axis(x)})
    keep = make.pick([0, 1])
    op = make.pick(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"])
    if op in ("ReduceMax", "ReduceMin") and any(isinstance(x.shape[axis], str) for axis in axes):
        make.allows_empty = False  # That gives an infinity, which merged layers may turn into NaN or not.
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keep or axis not in axes]
    return make.track(
        make.with_axes(op, x, [make.spelt(axis, x.rank) for axis in axes], keepdims=keep), shape
    )


@motif()
def softmax(make: Maker, x: Tensor) -> Tensor:
    return make.op(make.pick(["Softmax", "LogSoftmax"]), x, axis=make.spelt(make.axis(x), x.rank))


@motif()
def quantized(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 10)
    scale, zero = make.const(make.pick([0.05, 0.11])), make.const(make.pick([0, 128]), np.uint8)
    for _ in range(make.pick([1, 1, 2])):
        x = make.op(
            "DequantizeLinear", make.value("QuantizeLinear", x, scale, zero), scale, zero, shape=x.shape
        )
    return x


@motif()
def computed_constant(make: Maker, x: Tensor) -> Tensor:
    value = make.value(make.pick(["Neg", "Abs", "Tanh", "Exp", "Identity"]), operand(make, x))
    return make.either_order("Add", x, make.value(make.pick(["Add", "Mul"]), value, operand(make, x)))
