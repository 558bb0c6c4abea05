"""Scales around layers, layers side by side, and the identities of logic and casts."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from scripts.random_graphs.maker import END, Maker, Tensor, motif, need
from scripts.random_graphs.motifs_arithmetic import (
    batchnorm,
    bound,
    constant_arithmetic,
    conv,
    dense,
    operand,
    pool,
    unary,
    windowed,
)
from scripts.random_graphs.motifs_movement import concat, gather, pad, pieces, reshape, transpose, unit_axes


def passage(make: Maker, x: Tensor) -> Tensor:
    """Apply a few operators that a scale may or may not pass."""
    steps = [transpose, reshape, unit_axes, pool, unary, bound, pieces, concat, gather, constant_arithmetic]
    for _ in range(make.pick([0, 1, 1, 2, 3])):
        x = make.pick(steps)(make, x)
    return x


@motif(3)
def scale_beside_layer(make: Maker, x: Tensor) -> Tensor:
    layer, scale = make.pick([conv, dense]), make.pick([constant_arithmetic, constant_arithmetic, batchnorm])
    first, last = (layer, scale) if make.chance() else (scale, layer)
    return last(make, passage(make, first(make, x)))


def plain_conv(
    make: Maker, x: Tensor, filters: int, kernel: int, pads: tuple[int, int], group: int = 1
) -> Tensor:
    need(3 <= x.rank <= 4)
    spatial = x.rank - 2
    need(all(isinstance(dim, str) or dim + sum(pads) >= kernel for dim in x.shape[2:]))
    grown = sum(pads) - kernel + 1
    sizes = [
        dim + grown if isinstance(dim, int) else make.fresh("d") if grown else dim for dim in x.shape[2:]
    ]
    weights = [make.weight(filters, x.size(1) // group, *[kernel] * spatial, scale=0.3)]
    weights += [make.weight(filters)] if make.chance() else []
    amounts = [pad for pad in pads for _ in range(spatial)]
    return make.op("Conv", x, *weights, pads=amounts, group=group, shape=[x.shape[0], filters, *sizes])


@motif()
def conv_branches(make: Maker, x: Tensor) -> Tensor:
    channels = x.size(1)
    group = make.pick([1, channels])
    total = plain_conv(make, x, channels, 3, make.pick([(1, 1), (1, 1), (2, 0)]), group)
    for _ in range(make.pick([1, 2])):
        kernel, pads = make.pick([(1, (0, 0)), (2, (1, 0)), (2, (0, 1)), (3, (1, 1))])
        branch = make.pick([x, batchnorm(make, x), plain_conv(make, x, channels, kernel, pads, group)])
        total = make.either_order("Add", total, branch)
    return total


@motif()
def conv_chain(make: Maker, x: Tensor) -> Tensor:
    for _ in range(2):
        x = plain_conv(
            make, x, make.pick([2, 5]), *make.pick([(1, (0, 0)), (1, (0, 0)), (3, (1, 1)), (2, (0, 0))])
        )
    return x


@motif()
def cropped_conv(make: Maker, x: Tensor) -> Tensor:
    y = plain_conv(make, x, 3, 3, (2, 2))
    start, dropped = make.pick([0, 1, 3]), make.pick([0, 1, 2])
    size = y.size(2) - start - dropped
    need(size > 0)
    return make.track(make.slice(y, 2, start, -dropped or END), y.resized(2, size))


@motif()
def padded_window(make: Maker, x: Tensor) -> Tensor:
    need(3 <= x.rank <= 4)
    x = make.op("Relu", x) if make.chance() else x
    amounts, fill = [0, 0, *[1] * (x.rank - 2)] * 2, make.pick([0.0, 0.0, 0.0, 1.0])
    shape = [*x.shape[:2], *windowed(make, x, 1, 1, 1)]
    if make.opset < 11:
        y = make.op("Pad", x, pads=amounts, value=fill, shape=shape)
    else:
        y = make.op("Pad", x, amounts, make.const(fill), shape=shape)
    return make.pick([conv, pool])(make, y)


@motif(2)
def sibling_layers(make: Maker, x: Tensor) -> Tensor:
    is_conv, same = make.chance(0.3), make.pick([None, "Relu", "Tanh"])
    lanes = []
    for _ in range(make.pick([2, 3, 3])):
        y = plain_conv(make, x, make.pick([2, 3]), 3, (1, 1)) if is_conv else dense(make, x)
        y = constant_arithmetic(make, y) if make.chance(0.3) else y
        lanes.append(make.op(same or make.pick(["Sigmoid", "Abs", "Erf"]), y))
    axis = 1 if is_conv else x.rank - 1
    return make.op(
        "Concat", *lanes, axis=axis, shape=lanes[0].resized(axis, sum(y.size(axis) for y in lanes))
    )


@motif()
def sibling_integer_layers(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 11 and x.rank >= 2)
    make.allows_empty = False
    width = x.size(-1)
    # Whole numbers quantize alike, whatever rounding went before.
    levels = make.op("Sign", make.op("Relu", make.op("Sub", x, make.const(0.37))))
    codes, scale, zero = make.raw("DynamicQuantizeLinear", levels, outputs=3)
    total = x
    for _ in range(make.pick([2, 3])):
        columns = make.pick([(), (width,)])
        weights = make.const(make.numbers.integers(-20, 20, (width, width)), np.int8)
        product = make.value(
            "MatMulInteger", codes, weights, zero, make.const(np.full(columns, make.pick([0, 3])), np.int8)
        )
        factor = make.value("Mul", scale, make.const(make.numbers.uniform(0.01, 0.02, columns)))
        y = make.op("Mul", make.value("Cast", product, to=TensorProto.FLOAT), factor, shape=x.shape)
        total = make.op("Max", total, make.op("Add", y, make.weight(width)) if make.chance(0.7) else y)
    return total


@motif()
def gated_residual(make: Maker, x: Tensor) -> Tensor:
    width = x.size(-1)
    logits = make.op("Add", make.op("MatMul", x, make.weight(width, width)), make.weight(width))
    gate = make.op(make.pick(["HardSigmoid", "HardSigmoid", "Sigmoid"]), logits)
    return make.either_order("Add", x, make.either_order("Mul", x, gate))


@motif()
def feed_forward_block(make: Maker, x: Tensor) -> Tensor:
    width = x.size(-1)
    y = shortcut = make.op("Add", make.op("Tanh", x), make.weight(width))
    for op in ("Relu", "Identity"):
        y = make.op(op, make.op("Add", make.op("MatMul", y, make.weight(width, width)), make.weight(width)))
    return make.either_order("Add", y, shortcut)


@motif()
def adapter(make: Maker, x: Tensor) -> Tensor:
    width = x.size(-1)
    low = make.op("MatMul", x, make.weight(width, 1), shape=x.resized(-1, 1))
    update = make.op("Mul", make.op("MatMul", low, make.weight(1, width), shape=x.shape), operand(make, x))
    return make.either_order("Add", make.op("MatMul", x, make.weight(width, width)), update)


@motif()
def weighted_rms(make: Maker, x: Tensor) -> Tensor:
    need(x.rank)
    mean = make.with_axes("ReduceMean", make.op("Pow", x, make.const(2)), [make.spelt(x.rank - 1, x.rank)])
    inverse = make.value("Reciprocal", make.value("Sqrt", make.value("Add", mean, make.const(0.01))))
    return dense(
        make, make.either_order("Mul", make.either_order("Mul", x, inverse), make.weight(x.size(-1)))
    )


@motif()
def lookup(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 11)
    indices = make.value(
        "Cast", make.op("Mul", make.op("Sign", x), make.const(make.pick([1, 3, 4]))), to=make.pick([6, 7])
    )
    kind = make.pick(["OneHot", "Equal", "Gather"])
    indices = make.value("Cast", indices, to=TensorProto.INT64)
    shape = (*x.shape, 3)
    if kind == "Gather":
        rows = make.op("Gather", make.weight(5, 3), indices, shape=shape)
        return make.either_order("Mul", rows, make.op("Tanh", constant_arithmetic(make, rows)))
    if kind == "OneHot":
        hot = make.value("OneHot", indices, make.const(3, np.int64), make.const([make.pick([0, 0, 0.1]), 1]))
    else:
        hot = make.value(
            "Cast", make.value("Equal", make.with_axes("Unsqueeze", indices, [-1]), [0, 1, 2]), to=1
        )
    return dense(make, make.track(hot, shape))


@motif(2)
def mask_logic(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 12)
    whole, limit = make.value("Cast", make.op("Sign", x), to=TensorProto.INT32), make.pick([0, 0, 1])
    kind, dtype = make.pick([(TensorProto.INT32, np.int32), (TensorProto.INT64, np.int64), (1, np.float32)])
    operands = make.value("Cast", whole, to=kind), make.const(limit, dtype)
    tests = [make.value(make.pick(["Less", "Greater", "Equal"]), *operands) for _ in range(2)]
    tests = [make.value("Not", test) if make.chance(0.4) else test for test in tests]
    truth = make.value(make.pick(["And", "Or", "Or", "Xor"]), *tests)
    return constant_arithmetic(make, make.op("Cast", truth, to=TensorProto.FLOAT, shape=x.shape))


@motif()
def signs_and_roots(make: Maker, x: Tensor) -> Tensor:
    other = make.similar(x)
    positive = make.op("Add", make.op("Abs", other), make.const(0.5))
    match make.pick(range(5)):
        case 0:
            return make.op(make.pick(["Mul", "Add", "Sub"]), make.op("Neg", x), make.op("Neg", positive))
        case 1:
            return make.op(make.pick(["Mul", "Div"]), x, make.op("Reciprocal", positive))
        case 2:
            return make.op("Pow", make.op("Sqrt", positive), make.const(2))
        case 3:
            factor = operand(make, x)
            return make.op("Sub", make.op("Mul", make.op("Erf", x), factor), make.op("Mul", other, factor))
    cube = make.op("Mul", x, make.op("Mul", x, make.op("Mul", make.const(0.05), x)))
    inner = make.op("Mul", make.op("Add", x, cube), make.const(0.8))
    return make.op("Add", make.op("Tanh", inner), make.const(1))


@motif()
def spelt_reduction(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    size = x.size(axis)
    if size % 2 or make.chance():
        total = make.track(make.with_axes("ReduceSum", x, [axis]), x.resized(axis, 1))
        return make.op("Div", total, make.const(make.pick([size, size, 7])))
    shape = x.resized(axis, size // 2)
    halves = [make.track(make.slice(x, axis, start, start + size // 2), shape) for start in (0, size // 2)]
    return make.op("Sqrt", make.op("Add", *[make.op("Mul", half, half) for half in halves]))


@motif()
def repeated_step(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 2)
    if make.chance():
        return pad(make, pad(make, x))
    op = make.pick(["ReduceMax", "ReduceSum", "ReduceMean"])
    for axis in make.random.sample(range(x.rank), 2):
        need(x.size(axis))
        x = make.track(make.with_axes(op, x, [axis]), x.resized(axis, 1))
    return x


@motif()
def clipped_quantizer(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 10)
    # Multiples of a third lie far from the ties of these scales.
    levels = make.op("Div", make.op("Sign", x), make.const(3))
    clipped = make.op("Relu", levels) if make.chance() else make.clip(levels, 0.0, make.pick([0.25, 6.0]))
    parameters = make.const(0.01), make.const(make.pick([0, 0, 9]), np.uint8)
    return make.op(
        "DequantizeLinear", make.value("QuantizeLinear", clipped, *parameters), *parameters, shape=x.shape
    )


@motif()
def scaled_column(make: Maker, x: Tensor) -> Tensor:
    need(x.rank <= 2 and all(isinstance(dim, str) or dim <= 2 for dim in x.shape))
    rows = make.op(
        "Add",
        make.with_axes("Unsqueeze", x, [x.rank, x.rank + 1]),
        make.weight(1024, 1),
        shape=(*x.shape, 1024, 1),
    )
    return make.op("Mul", make.op("Sin", rows), make.const(0.3))
