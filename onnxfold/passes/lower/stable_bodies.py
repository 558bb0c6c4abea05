"""Spell out the operators whose function bodies in ONNX cancel, overflow or refuse some shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.convert.adapter import Converted
from onnxfold.passes.convert.expansions import (
    expand_group_normalization,
    expand_layer_normalization,
    expand_packed_rotation,
    has_packed_heads,
)
from onnxfold.passes.convert.signature import UnconvertibleError
from onnxfold.rewrite import Builder, Outcome

_MVN_EPSILON = 1e-9  # As in ONNX's body.


def _softplus(node: Node, build: Builder) -> Converted:
    x, op = node.inputs[0], build.op
    tail = op("Log", op("Add", op("Exp", op("Neg", op("Abs", x))), build.const(1, x.dtype)))
    return op("Add", op("Relu", x), tail)


def _log_sum_exp(node: Node, build: Builder) -> Converted:
    x, axes, keeps = node.inputs[0], node.ints("axes", 1), bool(node.attr("keepdims"))
    if axes is None:
        raise UnconvertibleError("its axes are not constant")
    if not axes and node.attr("noop_with_empty_axes"):
        return x
    end = float(np.finfo(dtypes.to_numpy(x.dtype)).max)

    def largest(keepdims: bool) -> Value:  # Finite, since inf - inf would give NaN.
        return build.clip(build.reduce("ReduceMax", x, axes, keepdims), -end, end)

    total = build.reduce("ReduceSum", build.op("Exp", build.op("Sub", x, largest(True))), axes, keeps)
    return build.op("Add", build.op("Log", total), largest(keeps))


def _mean_variance(node: Node, build: Builder) -> Converted:
    x, axes, op = node.inputs[0], node.attr("axes"), build.op
    deviation = op("Sub", x, build.reduce("ReduceMean", x, axes))
    spread = op("Sqrt", build.reduce("ReduceMean", op("Mul", deviation, deviation), axes))
    return op("Div", deviation, op("Add", spread, build.const(_MVN_EPSILON, x.dtype)))


_BODIES: dict[str, Callable[[Node, Builder], Converted]] = {
    "GroupNormalization": expand_group_normalization,
    "LayerNormalization": expand_layer_normalization,
    "MeanVarianceNormalization": _mean_variance,
    "ReduceLogSumExp": _log_sum_exp,
    "RotaryEmbedding": expand_packed_rotation,
    "Softplus": _softplus,
}


def has_stable_body(node: Node) -> bool:
    if node.op not in _BODIES or (node.op == "RotaryEmbedding" and not has_packed_heads(node)):
        return False
    dtype = node.inputs[0].dtype
    return dtype in dtypes.FLOATS and not (node.op == "ReduceLogSumExp" and dtype == dtypes.BFLOAT16)


def stable_body(node: Node, build: Builder) -> Outcome:
    try:
        staged = _BODIES[node.op](node, build)
    except UnconvertibleError as error:
        return str(error)
    return dict(zip(node.outputs, staged, strict=False)) if isinstance(staged, Sequence) else staged
