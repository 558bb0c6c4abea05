"""Shapes of elementwise operators, reductions and products."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.infer.elements import elements_of, known_elements, listed_numbers
from onnxfold.infer.registry import (
    CannotRunError,
    Constraints,
    Partial,
    UnknownError,
    axis_in,
    replaced,
    require_rank,
    shape_of,
    shape_rule,
    shapes_rule,
)
from onnxfold.ir import Dim, Node, Shape
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ir.dim_math import broadcast, broadcast_shapes
from onnxfold.ops.accessors import second_operand
from onnxfold.ops.traits import ARG_REDUCTIONS, BROADCASTING, MICROSOFT, REDUCTIONS, SAME_SHAPE, SOFTMAXES


@shape_rule(SAME_SHAPE)
def same_shape(node: Node, constraints: Constraints) -> Partial:
    return node.inputs[0].shape


@shape_rule(SOFTMAXES)
def softmax(node: Node, constraints: Constraints) -> Partial:
    shape = node.inputs[0].shape
    if shape and node.version >= 11:  # Earlier opsets state no range for the axis.
        axis_in(node.attr("axis"), len(shape))
    return shape


# PRelu's slope may not enlarge the data by the specification, but does so in onnxruntime.
@shape_rule(BROADCASTING | {"PRelu", "StringConcat"})
def broadcast_inputs(node: Node, constraints: Constraints) -> Partial:
    shape = constraints.broadcast([value.shape for value in node.inputs])
    divisors = known_elements(node.inputs[1]) if node.op in ("Div", "Mod") else None
    if 0 in (divisors or ()) and shape is not None and all(map(is_nonzero, shape)):
        raise CannotRunError  # An integer division by zero.
    return shape


@shapes_rule("Dropout")
def dropout(node: Node, constraints: Constraints) -> Sequence[Partial]:
    return [node.inputs[0].shape] * 2


@shapes_rule("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, constraints: Constraints) -> Sequence[Partial]:
    return [node.inputs[0].shape, (), ()]


@shapes_rule("BatchNormalization")
def batch_normalization(node: Node, constraints: Constraints) -> Sequence[Partial]:
    return [node.inputs[0].shape, *[node.inputs[3].shape] * 4]


@shapes_rule("LayerNormalization")
def layer_normalization(node: Node, constraints: Constraints) -> Sequence[Partial]:
    shape = shape_of(node.inputs[0])
    axis = axis_in(node.attr("axis", -1), len(shape))
    statistics = (*shape[:axis], *[1] * (len(shape) - axis))
    return [shape, statistics, statistics]


def _reduced(shape: Shape, axes: Sequence[int], keep: bool) -> Partial:
    gone = {axis_in(axis, len(shape)) for axis in axes}
    return [1 if axis in gone else dim for axis, dim in enumerate(shape) if keep or axis not in gone]


@shape_rule(REDUCTIONS)
def reduce(node: Node, constraints: Constraints) -> Partial:
    data, keep = node.inputs[0], node.attr("keepdims")
    if (given := node.input(1)) is not None and known_elements(given) is None and given.shape != (0,):
        return [1 if dim == 1 else None for dim in shape_of(data)] if keep else None
    axes = listed_numbers(node, "axes", 1)
    if axes:
        return _reduced(shape_of(data), axes, keep)
    if node.attr("noop_with_empty_axes"):
        return data.shape
    return [1] * len(shape_of(data)) if keep else ()


@shape_rule(ARG_REDUCTIONS)
def arg_extreme(node: Node, constraints: Constraints) -> Partial:
    return _reduced(shape_of(node.inputs[0]), [node.attr("axis")], node.attr("keepdims"))


@shapes_rule("TopK")
def top_k(node: Node, constraints: Constraints) -> Sequence[Partial]:
    count = node.attr("k") if node.version < 10 else elements_of(node.inputs[1])[0]
    shape = shape_of(node.inputs[0])
    axis = axis_in(node.attr("axis"), len(shape))
    if isinstance(count, int) and isinstance(size := shape[axis], int) and count > size:
        raise CannotRunError
    return [replaced(shape, axis, count)] * 2


def matmul_shape(left: Shape, right: Shape, constraints: Constraints) -> Partial:
    constraints.same(left[-1], right[-2] if len(right) > 1 else right[0])
    batch = constraints.broadcast([left[:-2], right[:-2]])
    if batch is None:
        raise UnknownError
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


@shape_rule("MatMul MatMulInteger QLinearMatMul")
@shape_rule("DynamicQuantizeMatMul MatMulIntegerToFloat", MICROSOFT)
def matmul(node: Node, constraints: Constraints) -> Partial:
    return matmul_shape(shape_of(node.inputs[0]), shape_of(second_operand(node)), constraints)


@shape_rule("Gemm")
def gemm(node: Node, constraints: Constraints) -> Partial:
    left, right = node.inputs[0].shape, node.inputs[1].shape
    if node.version < 29:
        return gemm_shape(node, left, right, constraints)
    if not left:
        return None
    # From opset 29 the first operand may be a vector, or have leading axes.
    matrix = left[-2:] if len(left) > 1 else (left[0], 1) if node.attr("transA") else (1, left[0])
    rows, columns = gemm_shape(node, matrix, right, constraints) or (None, None)
    return [*left[:-2], rows, columns] if len(left) > 1 else [columns]


def gemm_shape(node: Node, left: Shape | None, right: Shape | None, constraints: Constraints) -> Partial:
    if left is not None and len(left) == 1:
        raise UnknownError  # onnxruntime takes a vector for a row, against the specification.
    require_rank(left, 2)
    require_rank(right, 2)
    rows, left_inner = (left or (None, None))[:: -1 if node.attr("transA") else 1]
    right_inner, columns = (right or (None, None))[:: -1 if node.attr("transB") else 1]
    if left_inner is not None and right_inner is not None:
        constraints.same(left_inner, right_inner)
    return [rows, columns]


@shape_rule("Det")
def determinant(node: Node, constraints: Constraints) -> Partial:
    shape = shape_of(node.inputs[0])
    constraints.same(shape[-1], shape[-2])
    return shape[:-2]


@shape_rule("Einsum")
def einsum(node: Node, constraints: Constraints) -> Partial:
    given, arrow, wanted = node.attr("equation", "").replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Dim] = {}
    batches = []
    for term, value in zip(given.split(","), node.inputs, strict=True):
        shape = shape_of(value)
        if "." in term:
            start = term.index(".")
            end = len(shape) - (len(term) - 1 - start)
            batches.append(shape[start:end])
            shape = shape[:start] + shape[end:]
        for label, dim in zip(term.replace(".", ""), shape, strict=True):
            sizes[label] = broadcast(sizes.get(label, 1), dim)
    if not arrow:
        single = sorted(label for label in sizes if given.count(label) == 1)
        if not (given.islower() or given.isupper()):
            return None  # Runtimes disagree on which case comes first.
        wanted = "." + "".join(single)
    batch = broadcast_shapes(*batches)
    if batch is None:
        return None
    return [dim for label in wanted for dim in (batch if label == "." else [sizes.get(label)])]
