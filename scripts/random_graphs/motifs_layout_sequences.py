"""Sequences that are edited, unbound or filled by a Loop, and Scan."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from scripts.random_graphs.maker import Maker, Tensor, motif, need
from scripts.random_graphs.motifs_control import floats


def stacked(make: Maker, sequence: str, item: Tensor, length: int) -> Tensor:
    axis = make.pick(range(item.rank + 1))
    shape = (*item.shape[:axis], length, *item.shape[axis:])
    return make.op("ConcatFromSequence", sequence, axis=make.spelt(axis, len(shape)), new_axis=1, shape=shape)


@motif()
def edited_sequence(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 11)
    sequence, length = make.value("SequenceInsert", make.value("SequenceEmpty"), x), 1
    for op in ("Sin", "Cos", "Tanh")[: make.pick([1, 2, 3])]:
        position = [make.const(make.pick(range(-length, length)), np.int64)] if make.chance() else []
        if length > 1 and make.chance(0.4):
            sequence, length = make.value("SequenceErase", sequence, *position), length - 1
        else:
            sequence, length = make.value("SequenceInsert", sequence, make.op(op, x), *position), length + 1
    if make.chance():
        return stacked(make, sequence, x, length)
    return make.op(
        "SequenceAt", sequence, make.const(make.pick(range(-length, length)), np.int64), shape=x.shape
    )


@motif()
def unbound(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 11 and x.rank >= 2)
    axis = make.axis(x)
    length, item = x.size(axis), Tensor("", x.shape[:axis] + x.shape[axis + 1 :])
    sequence = make.value("SplitToSequence", x, axis=make.spelt(axis, x.rank), keepdims=0)
    if make.chance():
        return stacked(make, sequence, item, length)
    return make.op(
        "SequenceAt", sequence, make.const(make.pick(range(-length, length)), np.int64), shape=item.shape
    )


@motif()
def appending_loop(make: Maker, x: Tensor) -> Tensor:
    need(make.depth < 2 and make.opset >= 13)
    index, going, items, trips = (
        make.fresh("i"),
        make.fresh("going"),
        make.fresh("items"),
        make.pick([1, 2, 3]),
    )
    with make.body() as nodes:
        state = make.track(make.fresh("state"), x.shape)
        update = make.op("Tanh", make.grow(state, same_shape=True))
        position = [make.const(0, np.int64)] if make.chance(0.2) else []
        longer = make.value("SequenceInsert", items, make.pick([update, state, x]), *position)
        more = make.value("Identity", going)
    flags = [helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in (going, more)]
    lists = [
        helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None) for name in (items, longer)
    ]
    inputs = [
        helper.make_tensor_value_info(index, TensorProto.INT64, []),
        flags[0],
        floats(state.name),
        lists[0],
    ]
    body = helper.make_graph(nodes, make.fresh("body"), inputs, [flags[1], floats(update.name), lists[1]])
    start = make.const(trips, np.int64), make.const(True, bool), x, make.value("SequenceEmpty")
    return stacked(make, make.raw("Loop", *start, outputs=2, body=body)[1], x, trips)


@motif()
def scan(make: Maker, x: Tensor) -> Tensor:
    need(make.depth < 2 and make.opset >= 11 and x.rank >= 2 and x.size(0))
    first = make.op("Gather", x, make.const(0, np.int64), shape=x.shape[1:])
    with make.body() as nodes:
        state, row = (make.track(make.fresh(stem), first.shape) for stem in ("state", "row"))
        step = make.op("Add", make.grow(make.pick([first, state]), same_shape=True), row)
        results = [make.op(*make.pick([("Identity", state), ("Tanh", step)])), make.op("Sin", row), step]
    body = helper.make_graph(
        nodes, make.fresh("body"), [floats(state.name), floats(row.name)], [floats(y.name) for y in results]
    )
    directions = [make.pick([0, 1]), make.pick([0, 1])]
    names = make.raw(
        "Scan", first, x, outputs=3, body=body, num_scan_inputs=1, scan_output_directions=directions
    )
    return make.track(make.pick(names[1:]), x.shape)
