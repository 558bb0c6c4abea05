"""If and Loop, with bodies made of the other motifs."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper

from scripts.random_graphs.maker import Maker, Tensor, motif, need


def floats(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def condition(make: Maker, x: Tensor) -> str:
    kind = make.pick(["constant", "size", "rank", "input", "input"])
    if kind == "input":
        return make.value("Not", "flag") if make.chance(0.3) else "flag"
    if kind == "constant":
        return make.const(make.chance(), bool)
    number = make.dim(x, make.axis(x)) if kind == "size" else make.value("Size", make.value("Shape", x))
    return make.value("Equal", number, make.const(make.pick([1, 2, 3]), np.int64))


@motif(2)
def branches(make: Maker, x: Tensor) -> Tensor:
    need(make.depth < 2 and make.opset >= 11)
    shared = make.pick([None, "Tanh", "Neg"])

    def branch() -> GraphProto:
        with make.body() as nodes:
            y = make.op(shared, x) if shared else x
            for _ in range(make.pick([0, 1, 2])):
                y = make.grow(y, same_shape=True)
            results = [make.op(shared or "Identity", y), make.op("Identity", make.similar(x))]
        return helper.make_graph(nodes, make.fresh("branch"), [], [floats(result.name) for result in results])

    names = make.raw("If", condition(make, x), outputs=2, then_branch=branch(), else_branch=branch())
    results = [make.track(name, x.shape) for name in names]
    return make.pick(results)


@motif(2)
def loop(make: Maker, x: Tensor) -> Tensor:
    need(make.depth < 2 and make.opset >= 11)
    trips = make.const(make.pick([0, 1, 2, 3]), np.int64)
    if make.chance():
        axis = make.axis(x)
        trips = make.with_axes("Squeeze", make.dim(x, axis), [0])
        make.allows_long &= isinstance(x.shape[axis], int)
    other, index, going = make.similar(x), make.fresh("i"), make.fresh("going")
    with make.body() as nodes:
        state, steady = (make.track(make.fresh("state"), x.shape) for _ in range(2))
        invariant = make.grow(make.pick([x, steady]), same_shape=True)
        update = make.op("Tanh", make.op("Add", make.grow(state, same_shape=True), invariant))
        results = [update, make.op("Identity", steady if make.chance(0.7) else state), make.op("Neg", update)]
        more = make.value("Identity", going)
    inputs = [helper.make_tensor_value_info(index, TensorProto.INT64, [])]
    inputs += [
        helper.make_tensor_value_info(going, TensorProto.BOOL, []),
        floats(state.name),
        floats(steady.name),
    ]
    outputs = [helper.make_tensor_value_info(more, TensorProto.BOOL, []), *[floats(y.name) for y in results]]
    body = helper.make_graph(nodes, make.fresh("body"), inputs, outputs)
    names = make.raw("Loop", trips, make.const(True, bool), x, other, outputs=3, body=body)
    return make.pick([make.track(name, x.shape) for name in names[:2]])
