"""Spell out operators that an older opset lacks, where their schema's body is missing or is much longer."""

from __future__ import annotations

import math

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import LAYER_NORMS
from onnxfold.passes.convert.adapter import Converted, expands, rank_of, reshape_like, size_of
from onnxfold.passes.convert.signature import UnconvertibleError
from onnxfold.rewrite import Builder


def _with(build: Builder, op: str, x: Value, number: float) -> Value:
    if not x.dtype:
        raise UnconvertibleError("the type of its input is not known")
    return build.op(op, x, build.const(number, x.dtype))


@expands("Gelu")
def expand_gelu(node: Node, build: Builder) -> Converted:
    """This order is the one that runtimes recognize."""
    x = node.inputs[0]
    if node.attr("approximate") == "tanh":
        cubic = build.op("Add", x, _with(build, "Mul", _with(build, "Pow", x, 3), 0.044715))
        gate = build.op("Tanh", _with(build, "Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = build.op("Erf", _with(build, "Div", x, math.sqrt(2)))
    return build.op("Mul", _with(build, "Mul", x, 0.5), _with(build, "Add", gate, 1))


@expands("CastLike")
def expand_cast_like(node: Node, build: Builder) -> Converted:
    x, like = node.inputs
    if not like.dtype:
        raise UnconvertibleError("the type of its second input is not known")
    return build.cast(x, like.dtype)


@expands("GreaterOrEqual", "LessOrEqual")
def expand_integer_comparison(node: Node, build: Builder) -> Converted:
    """Without NaN, one comparison is enough."""
    if node.inputs[0].dtype not in dtypes.INTEGERS:
        return None
    return build.op("Not", build.op("Less" if node.op == "GreaterOrEqual" else "Greater", *node.inputs))


@expands("ConstantOfShape")
def expand_constant_of_shape(node: Node, build: Builder) -> Converted:
    fill = node.attr("value")
    return build.op(
        "Expand", np.zeros((), np.float32) if fill is None else fill.numpy().reshape(()), node.inputs[0]
    )


@expands("Trilu")
def expand_trilu(node: Node, build: Builder) -> Converted:
    x, offset = node.inputs[0], node.input(1)
    if x.dtype not in dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL}:
        raise UnconvertibleError("its input holds no numbers")
    shape, rank = build.op("Shape", x), rank_of(x)

    def positions(axis: int) -> Value:
        if x.shape is not None and isinstance(size := x.shape[axis], int):
            return build.const(np.arange(size))
        return build.op("Range", build.const(0), build.op("Gather", shape, build.const(axis)), build.const(1))

    diagonal = build.unsqueeze(positions(rank - 2), [1])
    diagonal = diagonal if offset is None else build.op("Add", diagonal, offset)
    outside = build.op("Less" if node.attr("upper") else "Greater", positions(rank - 1), diagonal)
    if x.dtype == dtypes.BOOL:
        return build.op("And", x, build.op("Not", outside))
    return build.op("Where", outside, build.const(0, x.dtype), x)


def _standardize(
    node: Node, build: Builder, x: Value, axes: range, centered: bool
) -> tuple[Value, Value, Value]:
    """Return the normalized values in x's type, the mean and the standard deviation."""
    if not x.dtype:
        raise UnconvertibleError("the type of its input is not known")
    wide = x if x.dtype == dtypes.DOUBLE else build.cast(x, node.attr("stash_type", dtypes.FLOAT))
    mean = build.reduce("ReduceMean", wide, axes)
    deviation = build.op("Sub", wide, mean) if centered else wide
    # Runtimes know the pattern by its Pow, which small devices lack.
    has_pow = build.can_use("Pow")
    square = _with(build, "Pow", deviation, 2) if has_pow else build.op("Mul", deviation, deviation)
    variance = build.reduce("ReduceMean", square, axes)
    spread = build.op("Sqrt", _with(build, "Add", variance, node.attr("epsilon")))
    return build.cast(build.op("Div", deviation, spread), x.dtype), mean, spread


@expands(*LAYER_NORMS)
def expand_layer_normalization(node: Node, build: Builder) -> Converted:
    x, scale, bias, axis = node.inputs[0], node.inputs[1], node.input(2), node.attr("axis")
    axes = range(axis, 0) if axis < 0 and build.opset >= 11 else range(axis % rank_of(x), rank_of(x))
    y, mean, spread = _standardize(node, build, x, axes, node.op == "LayerNormalization")
    y = build.op("Mul", build.cast(y, scale.dtype or x.dtype), scale)
    statistics = [build.cast(v, node.attr("stash_type")) for v in (mean, build.op("Reciprocal", spread))]
    return [y if bias is None else build.op("Add", y, bias), *statistics]


def check_group_parameters(node: Node) -> None:
    """Some exporters wrote a scale for each channel at opset 18, which has one for each group."""
    shapes = [value.static_shape for value in node.inputs[1:]]
    if node.version < 21 and not {*shapes} <= {None, (node.attr("num_groups"),)}:
        raise UnconvertibleError("its scale and bias do not have one entry for each group")


@expands("GroupNormalization")
def expand_group_normalization(node: Node, build: Builder) -> Converted:
    check_group_parameters(node)
    x, scale, bias = node.inputs
    groups = node.attr("num_groups")

    def affine(y: Value, rank: int) -> Value:
        factor, shift = (build.unsqueeze(value, range(1, rank - 1)) for value in (scale, bias))
        return build.op("Add", build.op("Mul", y, factor), shift)

    y = _standardize(node, build, build.reshape(x, [0, groups, -1]), range(2, 3), True)[0]
    if node.version < 21:
        return reshape_like(build, affine(y, 3), x)
    return affine(reshape_like(build, y, x), rank_of(x))


def has_packed_heads(node: Node) -> bool:
    """Tell whether a RotaryEmbedding takes `[batch, sequence, heads * size]` of a known width."""
    shape = node.inputs[0].shape or ()
    return len(shape) == 3 and isinstance(shape[2], int) and node.attr("num_heads", 0) > 0


@expands("RotaryEmbedding")
def expand_packed_rotation(node: Node, build: Builder) -> Converted:
    """ONNX's body splits the heads with a -1, which fails on an empty batch or sequence."""
    if not has_packed_heads(node):
        return None
    heads, width = node.attr("num_heads"), size_of(node.inputs[0], 2)
    x = build.reshape(node.inputs[0], [0, 0, heads, width // heads])
    return build.reshape(rotated_heads(node, x, width // heads, build), [0, 0, width])


def rotated_heads(node: Node, x: Value, size: int, build: Builder) -> Value:
    """Stage what a RotaryEmbedding does to `[batch, sequence, heads, size]`."""
    op, positions = build.op, node.input(3)
    turned = node.attr("rotary_embedding_dim") or size
    cos, sin = (
        build.unsqueeze(op("Gather", table, positions) if positions else table, [2])
        for table in node.inputs[1:3]
    )
    if node.attr("interleaved"):
        a, b = (op("Gather", x, np.arange(first, turned, 2), axis=3) for first in (0, 1))
    else:
        a, b = (build.slice(x, [start], [start + turned // 2], [3]) for start in (0, turned // 2))
    real, imaginary = (
        op("Sub", op("Mul", a, cos), op("Mul", b, sin)),
        op("Add", op("Mul", a, sin), op("Mul", b, cos)),
    )
    rest = [build.slice(x, [turned], [size], [3])] if turned < size else []
    y = build.concat([real, imaginary, *rest], 3)
    if node.attr("interleaved"):
        y = op(
            "Gather",
            y,
            np.argsort([*range(0, turned, 2), *range(1, turned, 2), *range(turned, size)]),
            axis=3,
        )
    return y


def gemm_as_matmul(node: Node, rank: int, build: Builder) -> Value:
    """Stage a Gemm whose first operand has this rank."""
    a, b = node.inputs[:2]
    if node.attr("transA") and rank > 1:
        a = build.transpose(a, [*range(rank - 2), rank - 1, rank - 2])
    y = build.op("MatMul", a, build.transpose(b, [1, 0]) if node.attr("transB") else b)

    def scaled(term: Value, name: str) -> Value:
        if (factor := node.attr(name)) % 1 and a.dtype not in dtypes.FLOATS:
            raise UnconvertibleError(f"its {name} is no integer")
        return term if factor == 1 else _with(build, "Mul", term, factor)

    y, bias = scaled(y, "alpha"), node.input(2)
    return y if bias is None or not node.attr("beta") else build.op("Add", y, scaled(bias, "beta"))
