"""Index ranges, masks and fills that are computed from a tensor's own dims."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from scripts.random_graphs.maker import Maker, Tensor, motif, need


def scalar_dim(make: Maker, x: Tensor, axis: int) -> str:
    return make.with_axes("Squeeze", make.dim(x, axis), [0])


def positions(make: Maker, x: Tensor, axis: int, rank: int = 1, place: int = 0) -> str:
    """Count along an axis, on axis `place` of a tensor whose other sizes are 1."""
    need(make.opset >= 11)
    line = make.value("Range", make.const(0, np.int64), scalar_dim(make, x, axis), make.const(1, np.int64))
    return make.with_axes("Unsqueeze", line, [i for i in range(rank) if i != place]) if rank > 1 else line


@motif()
def gather_range(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    shifted = make.value("Sub", positions(make, x, axis), make.const(make.pick([0, 0, 1]), np.int64))
    return make.op("Gather", x, shifted, axis=make.spelt(axis, x.rank))


@motif()
def gather_from_flattened(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 2)
    rows = make.value("Mul", positions(make, x, 0, 2, 0), make.dim(x, 1) if make.chance(0.8) else [0])
    return make.op(
        "Gather",
        make.value("Reshape", x, [-1]),
        make.value("Add", rows, positions(make, x, 1)),
        shape=x.shape,
    )


@motif()
def assign_slice(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    place = make.pick(range(x.size(axis)))
    lines = [*[positions(make, x, i, axis + 1, i) for i in range(axis)], make.const([place], np.int64)]
    grid = make.value("Concat", *[make.dim(x, i) for i in range(axis)], [1], axis=0)
    parts = [make.with_axes("Unsqueeze", make.value("Expand", line, grid), [axis + 1]) for line in lines]
    need(make.opset >= 11)
    indices = make.value("Concat", *parts, axis=-1)
    updates = make.value("Tanh", make.slice(x, axis, place, place + 1))
    if make.chance():
        updates = make.value("ConstantOfShape", make.value("Shape", updates))
    return make.op("ScatterND", x, indices, updates)


@motif()
def mask_by_position(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 1)
    bound = make.const(make.pick([-1, 0, 1]), np.int64)
    mask = make.value(make.pick(["Less", "Greater", "Equal"]), positions(make, x, x.rank - 1), bound)
    return make.op("Where", mask, x, make.const(0.5))


@motif()
def combine_with_fill(make: Maker, x: Tensor) -> Tensor:
    fill = numpy_helper.from_array(np.array([make.pick([0, 1, 2])], np.float32))
    filled = make.value("ConstantOfShape", make.shape_of(x.shape), value=fill)
    filled = make.value("Abs", filled) if make.chance(0.3) else filled
    return make.either_order(make.pick(["Add", "Mul", "Sub"]), x, filled)


@motif()
def look_up_expanded_indices(make: Maker, x: Tensor) -> Tensor:
    need(x.rank >= 2)
    indices = make.value("Expand", [make.pick([0, 1, -1])], make.shape_of(x.shape[:-1]))
    return make.either_order("Add", x, make.value("Gather", make.weight(2, x.size(-1)), indices))


@motif()
def slice_to_computed_end(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 10)
    axis, gap = make.axis(x), make.pick([0, 0, 1, 2, 3])
    repeated = make.value("Concat", x, x, x, x, axis=axis)
    end = make.value("Sub", make.value("Mul", make.dim(x, axis), [4]), [gap])
    cut = make.value("Slice", repeated, [0], end, [axis])
    return make.op("Slice", cut, [0], make.dim(x, axis), [axis], shape=x.shape)


@motif()
def guarded_squeeze(make: Maker, x: Tensor) -> Tensor:
    """Squeeze an axis if it is 1, as exporters do, before an operator that needs it gone."""
    need(x.rank == 2 and make.opset >= 11)
    # Only a run shows that the new axis has size 1.
    size = make.value("Cast", make.value("Cast", make.dim(x, 0), to=TensorProto.FLOAT), to=TensorProto.INT64)
    one = make.value("Add", make.value("Sub", size, make.dim(x, 0)), [1])
    hidden = make.value(
        "Tile", make.with_axes("Unsqueeze", x, [2]), make.value("Concat", [1, 1], one, axis=0)
    )
    branches = {}
    for name in ("then_branch", "else_branch"):
        with make.body() as nodes:
            result = (
                make.with_axes("Squeeze", hidden, [2])
                if name == "then_branch"
                else make.value("Identity", hidden)
            )
        output = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
        branches[name] = helper.make_graph(nodes, name, [], [output])
    picked = make.value(
        "If", make.value("Equal", make.slice(make.value("Shape", hidden), 0, 2, 3), [1]), **branches
    )
    return make.op("Gemm", picked, make.weight(x.size(1), 3), shape=(x.shape[0], 3))
