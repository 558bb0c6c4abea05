"""What the lowerings work on. Run with `--enable` and their names."""

from __future__ import annotations

import numpy as np

from scripts.random_graphs.maker import Maker, Tensor, motif, need


@motif()
def recurrence(make: Maker, x: Tensor) -> Tensor:
    need(x.rank == 3 and all(dim != 0 for dim in x.shape))
    op, gates = make.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, hidden = make.pick(["forward", "reverse", "bidirectional"]), make.pick([1, 2, 3])
    count = 2 if direction == "bidirectional" else 1
    operands = [make.weight(count, gates * hidden, x.size(2)), make.weight(count, gates * hidden, hidden)]
    if make.chance():
        operands.append(make.weight(count, 2 * gates * hidden))
    resets = {"linear_before_reset": make.pick([0, 1])} if op == "GRU" else {}
    make.allows_empty = False  # onnxruntime aborts on a sequence without steps.
    y, last = make.raw(op, x, *operands, outputs=2, hidden_size=hidden, direction=direction, **resets)
    if make.chance():
        return make.track(last, (count, x.shape[1], hidden))
    return make.track(y, (x.shape[0], count, x.shape[1], hidden))


@motif()
def layers_with_work_between(make: Maker, x: Tensor) -> Tensor:
    width, inner = x.size(-1), make.pick([1, 3, 4])
    need(width > 0)
    y = make.op("MatMul", x, make.weight(width, inner), shape=x.resized(-1, inner))
    y = make.grow(y, same_shape=True)
    y = make.op("MatMul", y, make.weight(inner, width), shape=x.shape)
    return make.either_order("Add", y, make.similar(x)) if make.chance() else y


@motif()
def quantized_weights(make: Maker, x: Tensor) -> Tensor:
    need(make.opset >= 13 and x.size(-1) > 0)
    levels = make.const(make.numbers.integers(-128, 128, (x.size(-1), 3)), np.int8)
    scale = make.const(make.numbers.uniform(0.002, 0.01, make.pick([(), (3,)])))
    return make.op("MatMul", x, make.value("DequantizeLinear", levels, scale), shape=x.resized(-1, 3))
