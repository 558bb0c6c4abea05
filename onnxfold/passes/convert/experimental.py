"""Spell out ONNX's early experimental operators. They have no schema, and runtimes drop them at opset 10."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.convert.signature import UnconvertibleError
from onnxfold.rewrite import END, Builder

_REMOVED_IN = 10


def _number(node: Node, build: Builder, name: str, default: float | None = None) -> Value:
    number = node.attr(name, default)
    if number is None:
        raise UnconvertibleError(f"it has no attribute {name!r}")
    return build.const(number, _type_of(node))


def _type_of(node: Node) -> int:
    return node.inputs[0].dtype or dtypes.FLOAT  # The only type that onnxruntime runs them in.


def _affine(node: Node, build: Builder) -> Value:
    scaled = build.op("Mul", node.inputs[0], _number(node, build, "alpha", 1))
    return build.op("Add", scaled, _number(node, build, "beta", 0))


def _scale(node: Node, build: Builder) -> Value:
    return build.op("Mul", node.inputs[0], _number(node, build, "scale", 1))


def _image_scaler(node: Node, build: Builder) -> Value:
    scaled, bias = _scale(node, build), node.attr("bias")
    return (
        build.op("Add", scaled, build.const(np.reshape(bias, (-1, 1, 1)), _type_of(node))) if bias else scaled
    )


def _scaled_activation(node: Node, build: Builder) -> Value:
    op = "Tanh" if node.operator.name == "ScaledTanh" else "Softplus"
    inner = build.op(op, build.op("Mul", node.inputs[0], _number(node, build, "beta")))
    return build.op("Mul", inner, _number(node, build, "alpha"))


def _crop(node: Node, build: Builder) -> Value:
    left, top, right, bottom = node.attr("border", ())
    if size := node.attr("scale"):
        ends = [top + size[0], left + size[1]]
    else:
        ends = [-bottom or END, -right or END]
    return build.slice(node.inputs[0], [top, left], ends, [2, 3])


def _dynamic_slice(node: Node, build: Builder) -> Value:
    return build.op("Slice", *node.inputs)


def _mean_variance(node: Node, build: Builder) -> Value:
    x, axes = node.inputs[0], [0, 1, 2, 3] if node.attr("across_channels") else [0, 2, 3]
    if node.attr("normalize_variance", 1):
        return build.op("MeanVarianceNormalization", x, axes=axes)
    return build.op("Sub", x, build.reduce("ReduceMean", x, axes))


def _mixed_layer_norm(node: Node, build: Builder) -> list[Value] | None:
    """The early form gives its scale's type, whatever it reads. The standard one takes a single type."""
    types = [value.dtype for value in node.inputs[:2]]
    if len(set(types)) < 2 or not all(types):
        return None
    wide = dtypes.DOUBLE if dtypes.DOUBLE in types else dtypes.FLOAT
    inputs = [build.cast(value, wide) for value in node.inputs if value.name]
    attributes = {name: node.attr(name) for name in ("axis", "epsilon")}
    y, *statistics = build.ops("LayerNormalization", *inputs, outputs=len(node.outputs), **attributes)
    return [build.cast(y, types[1]), *statistics]


def _refuse(node: Node, build: Builder) -> Value:
    raise UnconvertibleError(f"that opset has no {node.operator.name}")


_SPELLINGS: dict[str, Callable[[Node, Builder], Value]] = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _scaled_activation,
    "Scale": _scale,
    "ScaledTanh": _scaled_activation,
    **dict.fromkeys(("ConstantFill", "GRUUnit", "GivenTensorFill"), _refuse),
}


def spell_out_experimental(node: Node, build: Builder) -> Value | list[Value] | None:
    """Stage a node without a schema at the builder's opset; None if it can be carried along."""
    name = node.operator.name
    if name == "MeanVarianceNormalization":  # Opset 9 made it standard, with other attributes.
        return _mean_variance(node, build) if build.has(name) else None
    if name == "LayerNormalization":
        return _mixed_layer_norm(node, build) if build.has(name) else None
    # A model that has one at a later opset is meant for a runtime that kept it.
    is_lost = name in _SPELLINGS and node.operator.opset < _REMOVED_IN <= build.opset
    return _SPELLINGS[name](node, build) if is_lost else None
