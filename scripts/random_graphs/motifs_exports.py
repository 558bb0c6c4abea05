"""Detours that exporters take, and that stop converters: scatters, NonZero, Einsum and computed operands."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from scripts.random_graphs.maker import END, Maker, Tensor, motif, need


@motif()
def einsum_product(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 12 and 1 <= x.rank <= 4)
    make.allows_empty = False  # onnxruntime's Einsum can end the process on an empty operand.
    labels, axis = "abcd"[: x.rank], make.axis(x)
    if make.chance(0.3):
        equation = f"{labels}->{labels[::-1]}"
        return make.op("Einsum", x, equation=equation, shape=x.shape[::-1])
    flipped = make.chance()
    weight = make.weight(*(x.size(axis), 3)[:: -1 if flipped else 1])
    term = "z" + labels[axis] if flipped else labels[axis] + "z"
    equation = f"{labels},{term}->{labels.replace(labels[axis], 'z')}"
    return make.op("Einsum", x, weight, equation=equation, shape=x.resized(axis, 3))


@motif()
def work_at_rank_five(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 4 and x.size(1) % 2 == 0)
    sizes = [x.size(axis) for axis in (1, 2, 3)]
    groups = make.value("Reshape", x, [0, 2, sizes[0] // 2, *sizes[1:]])
    if make.chance():
        done = make.value("Transpose", groups, perm=[0, *make.random.sample(range(1, 5), 4)])
    else:
        done = make.value("Mul", groups, make.weight(*[make.pick([1, size]) for size in (2, 1, *sizes[1:])]))
    return make.op("Reshape", done, [0, *sizes], shape=x.shape)


@motif()
def unbind_packed_heads(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 3)
    packed = make.value("Reshape", make.value("MatMul", x, make.weight(x.size(2), 12)), [0, 0, 2, 2, 3])
    turned = make.value("Transpose", packed, perm=[2, 0, 3, 1, 4])
    pieces = [make.value("Gather", turned, make.const(index, np.int64)) for index in (0, make.pick([1, -1]))]
    return make.op("Mul", *pieces, shape=(x.shape[0], 2, x.shape[1], 3))


@motif()
def assign_in_steps(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 11)
    axis = make.axis(x)
    size, current = x.size(axis), x.name
    for _ in range(make.pick([1, 2, 4])):
        length = make.pick(range(1, min(size, 2) + 1))
        read, write = (make.pick(range(size - length + 1)) for _ in range(2))
        updates = make.value("Tanh", make.slice(current, axis, read, read + length))
        places = np.arange(write, write + length) - make.pick([0, 0, size])
        line = make.const(places.reshape([-1 if i == axis else 1 for i in range(x.rank)]), np.int64)
        indices = make.value("Expand", line, make.value("Shape", updates))
        current = make.value("ScatterElements", current, indices, updates, axis=make.spelt(axis, x.rank))
    return make.track(current, x.shape)


@motif()
def assign_by_mask(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 11 and x.rank >= 1)
    listed = make.value("NonZero", make.value("Less", x, make.const(0.25)))
    indices = make.value("Transpose", listed, perm=[1, 0])
    if make.chance():
        updates = make.value("Expand", make.const(2.0), make.slice(make.value("Shape", listed), 0, 1, END))
    else:
        updates = make.value("Tanh", make.value("GatherND", x, indices))
    return make.op("ScatterND", x, indices, updates)


@motif()
def count_by_nonzero(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 1)
    one = numpy_helper.from_array(np.array([1], np.int64))
    listed = make.value("NonZero", make.value("ConstantOfShape", make.dim(x, x.rank - 1), value=one))
    line = make.value("Cast", make.with_axes("Squeeze", listed, [0]), to=TensorProto.FLOAT)
    return make.op("Add", x, line)


@motif()
def resize_to_computed_sizes(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 13 and x.rank == 4)
    extra = make.pick([0, 0, 0, 1])
    shape = (*x.shape[:2], 2 * x.size(2), 2 * x.size(3) + extra)
    mapping = make.pick(["half_pixel", "asymmetric", "align_corners"])
    attributes = {"mode": make.pick(["nearest", "linear"]), "coordinate_transformation_mode": mapping}
    return make.op("Resize", x, "", "", make.shape_of(shape), shape=shape, **attributes)


@motif()
def start_from_filled_state(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 3)
    make.allows_empty = False
    state = make.value("Expand", make.const(make.pick([0, 0, 0.5])), make.shape_of((1, x.shape[1], 2)))
    weights = make.weight(1, 2, x.size(2)), make.weight(1, 2, 2)
    return make.op("RNN", x, *weights, "", "", state, hidden_size=2, shape=(x.shape[0], 1, x.shape[1], 2))


@motif()
def squeeze_inferred_axis(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 2 and make.opset >= 11)
    make.allows_empty = False  # Beside a 0, nothing decides a -1.
    doubled = make.value("Concat", x, x, axis=1)
    count = make.with_axes("Unsqueeze", make.value("Size", x), [0])
    rows = make.value("Reshape", doubled, make.value("Concat", [-1], count, axis=0))
    branches = {}
    for name, op in (("then_branch", "Neg"), ("else_branch", "Tanh")):
        with make.body() as nodes:
            output = helper.make_tensor_value_info(make.value(op, rows), TensorProto.FLOAT, None)
        branches[name] = helper.make_graph(nodes, name, [], [output])
    picked = make.value(
        "If", make.value("Equal", make.slice(make.value("Shape", rows), 0, 0, 1), [1]), **branches
    )
    return make.op("Reshape", make.slice(picked, 0, 0, 1), make.value("Shape", x), shape=x.shape)


@motif()
def add_summary_of_large_table(make: Maker, x: Tensor) -> Tensor:
    table = make.value("Abs", make.value("Sub", make.weight(80, 1), make.weight(80)))
    return make.op("Add", x, make.value("ReduceMax", table, keepdims=0))
