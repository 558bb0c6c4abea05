"""Arithmetic that invites a rewrite, before a step, a tie or the edge of a domain that shows its last bit."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from scripts.random_graphs.maker import UNGUARDED, Maker, Tensor, motif, need
from scripts.random_graphs.motifs_algebra import passage, spelt_reduction
from scripts.random_graphs.motifs_arithmetic import batchnorm, conv, dense, pool, reduction
from scripts.random_graphs.motifs_fusion import spelt_gate, spelt_gelu, spelt_normalization, spelt_softmax

TYPED = [0.1, 0.3, 0.7, 1.1, 3, 7, 10, 49, 255]


def _scaled(make: Maker, x: Tensor, factor: float) -> Tensor:
    if make.chance():
        return make.op("Div", x, make.const(1 / factor))
    return make.either_order("Mul", x, make.const(factor))


def there_and_back(make: Maker, x: Tensor) -> Tensor:
    """Scale or shift, and undo it, so that whole numbers come out whole or one rounding beside."""
    factor, shift = make.pick(TYPED) ** make.pick([1, -1]), make.pick([0, 0, *TYPED])
    x = _scaled(make, make.either_order("Add", x, make.const(shift)) if shift else x, factor)
    x = make.pick([passage, written_layer, pool])(make, x) if make.chance() else x
    if shift and make.chance():
        return _scaled(make, make.op("Sub", x, make.const(shift * factor)), 1 / factor)
    x = _scaled(make, x, 1 / factor)
    return make.op("Sub", x, make.const(shift)) if shift else x


def written_layer(make: Maker, x: Tensor) -> Tensor:
    """A layer whose weights someone wrote down, so that its sums can be exact."""
    levels = make.pick([(1,), (-1, 0, 1), (0.25, 0.5), (1, 2, 3)])
    if x.rank in (3, 4) and make.chance():
        shape = (x.size(1), x.size(1), *[3] * (x.rank - 2))
        weights = make.const(make.numbers.choice(levels, shape))
        return make.op("Conv", x, weights, pads=[1] * 2 * (x.rank - 2))
    return make.op("MatMul", x, make.const(make.numbers.choice(levels, (x.size(-1), x.size(-1)))))


def scaled_layer(make: Maker, x: Tensor) -> Tensor:
    x = make.pick([written_layer, written_layer, conv, dense, pool, reduction])(make, x)
    return batchnorm(make, x) if make.chance(0.2) else _scaled(make, x, 1 / make.pick(TYPED))


def ramp(make: Maker, x: Tensor) -> Tensor:
    """A HardSigmoid, or one whose ends stay just inside 0 and 1 on purpose."""
    low, high = make.pick([(0, 1), (0, 0.99999), (1e-6, 1), (1e-6, 0.999999)])
    slope, shift = make.pick([(0.2, 0.5), (1 / 6, 0.5), (0.1, 0.3)])
    if make.chance():
        return make.clip(make.either_order("Add", _scaled(make, x, slope), make.const(shift)), low, high)
    shifted = make.either_order("Add", x, make.const(shift / slope))
    return _scaled(make, make.clip(shifted, low / slope, high / slope), slope)


def nearly_idle(make: Maker, x: Tensor) -> Tensor:
    op, number = make.pick([("Mul", 0.99999), ("Div", 1.000001), ("Add", 1e-6), ("Sub", 1e-6)])
    return make.op(op, x, make.const(number))


def stretched(make: Maker, x: Tensor) -> Tensor:
    """Divide by the largest size or by the length, which gives exactly 1 somewhere."""
    axis, op = make.axis(x), make.pick(["ReduceMax", "ReduceL2"])
    need(x.size(axis))
    top = make.track(make.with_axes(op, make.op("Abs", x), [axis]), x.resized(axis, 1))
    top = make.op("Max", top, make.const(0.5))
    return make.op("Div", x, top) if make.chance() else make.op("Mul", x, make.op("Reciprocal", top))


def _step(make: Maker, x: Tensor) -> Tensor:
    x = make.op("Mul", x, make.const(make.pick([4, 10, 255]))) if make.chance(0.3) else x
    op = make.pick(["Floor", "Ceil", "Cast", "Sign"] + ["Round"] * (make.opset >= 11))
    if op != "Cast":
        return make.op(op, x)
    return make.op("Cast", make.value("Cast", x, to=TensorProto.INT64), to=TensorProto.FLOAT, shape=x.shape)


def _comparison(make: Maker, x: Tensor) -> Tensor:
    op = make.pick(["Greater", "Less"] + ["Equal", "GreaterOrEqual"] * (make.opset >= 12))
    other = make.similar(x) if make.chance(0.3) else make.const(make.pick([0, 1, 1, 3]))
    return make.op("Cast", make.value(op, x, other), to=TensorProto.FLOAT, shape=x.shape)


def _quantizer(make: Maker, x: Tensor) -> Tensor:
    """Whole numbers lie halfway between the levels."""
    need(make.opset >= 10)
    parameters = make.const(make.pick([2, 0.4])), make.const(make.pick([0, 128]), np.uint8)
    codes = make.value("QuantizeLinear", x, *parameters)
    return make.op("DequantizeLinear", codes, *parameters, shape=x.shape)


def _peaks(make: Maker, x: Tensor) -> Tensor:
    """A value ties with the maximum that it is part of, however inexact it is."""
    axis, factor = make.axis(x), make.pick(TYPED)
    need(x.size(axis))
    pair = [x, make.track(make.with_axes("ReduceMax", x, [axis]), x.resized(axis, 1))]
    pair = [make.op("Mul", y, make.const(factor)) for y in pair] if make.chance() else pair
    return make.op("Cast", make.value("Less", *pair), to=TensorProto.FLOAT, shape=x.shape)


def _tie(make: Maker, x: Tensor) -> Tensor:
    axis = make.axis(x)
    need(x.size(axis) > 1)
    index = make.value(make.pick(["ArgMax", "ArgMin"]), x, axis=axis)
    return make.op("Cast", index, to=TensorProto.FLOAT, shape=x.resized(axis, 1))


def _edge(make: Maker, x: Tensor) -> Tensor:
    """NaN and infinities become numbers of their own, since merged layers need not keep them apart."""
    x = make.op("Sub", make.const(1), x, shape=x.shape) if make.chance() else x
    op = make.pick(["Log", "Log", "Sqrt", "Pow", "Acos"])
    y = make.op(op, x, *[make.const(make.pick([1.5, 2.2]))] * (op == "Pow"), doc_string=UNGUARDED)
    clipped = make.clip(y, -30.0, 30.0)
    del make.tensors[-2:]  # No later motif may read them.
    return make.op("Where", make.value("IsNaN", y), make.const(-7), clipped)


@motif(3)
def rounding_before_a_step(make: Maker, x: Tensor) -> Tensor:
    own = [there_and_back, there_and_back, there_and_back, scaled_layer, scaled_layer, ramp, ramp, stretched]
    others = [nearly_idle, spelt_gate, spelt_gelu, spelt_normalization, spelt_softmax, spelt_reduction]
    for _ in range(make.pick([1, 1, 2])):
        x = make.pick(own if make.chance(0.7) else [*others, Maker.grow, Maker.grow])(make, x)
    x = passage(make, x) if make.chance(0.2) else x
    return make.pick([_step, _step, _comparison, _quantizer, _peaks, _tie, _edge, _edge])(make, x)
