"""Squares, roots, cubes and reciprocals."""

from __future__ import annotations

from onnxfold.infer.shapes_indexing import cut_span, listed_cuts
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.accessors import reduced_axes
from onnxfold.passes.algebra.definitions import FORMULAS
from onnxfold.passes.common.affine import affine_of
from onnxfold.passes.common.matching import (
    base_of_square,
    is_filled_with,
    keeps_shape,
    operand_orders,
    with_constant,
)
from onnxfold.passes.common.ranges import range_of
from onnxfold.passes.scales.scaling import FULL_FLOATS, is_tame
from onnxfold.rewrite import Builder, Outcome

Box = list[tuple[int, int] | None]  # The start and the size along each axis; None where it is whole.


@FORMULAS.rule("Mul", "Pow")
def cancel_root_and_square(node: Node, build: Builder) -> Outcome:
    """The square of a root of what cannot be negative goes, and that of ReduceL2 is ReduceSumSquare."""
    x = base_of_square(node)
    root = None if x is None or x.dtype not in FULL_FLOATS else x.made_by("Sqrt", "ReduceL2")
    if root is None:
        return None
    if root.op == "Sqrt":
        return root.inputs[0] if range_of(root.inputs[0]).low >= 0 else None
    axes = reduced_axes(root)
    if not axes or root.graph is not node.graph or root.output.users != [node]:
        return None
    return build.reduce("ReduceSumSquare", root.inputs[0], axes, bool(root.attr("keepdims")))


@FORMULAS.rule("Sqrt")
def hypotenuse_of_halves(node: Node, build: Builder) -> Outcome:
    """`sqrt(a * a + b * b)` of a tensor's two halves, as in a spectrum's magnitude, becomes ReduceL2."""
    total = node.inputs[0].sole_producer("Add")
    if total is None or node.output.dtype != dtypes.FLOAT:
        return None
    a, b = (base_of_square(value.sole_producer("Mul", "Pow")) for value in total.inputs)
    is_squared_first = a is None or b is None
    if a is None or b is None:
        a, b = total.inputs
    if a.shape is None or a.shape != b.shape or len(a.users + b.users) != 2:
        return None
    found = _joined_halves(a, b, is_squared_first, build)
    if found is None:
        return None
    whole, axis = found
    trailing = [size for size in a.shape[axis:] if isinstance(size, int) and size]
    if len(trailing) != len(a.shape) - axis:
        return None
    return build.reduce("ReduceL2", build.reshape(whole, [*[0] * axis, 2, *trailing]), [axis], keepdims=False)


def _joined_halves(a: Value, b: Value, is_squared_first: bool, build: Builder) -> tuple[Value, int] | None:
    """Return the tensor in which two pieces of one shape are neighbours, and the axis."""
    first, second = a.made_by("Split", "Slice"), b.made_by("Split", "Slice")
    if first is None or second is None or first.inputs[0] is not second.inputs[0]:
        return None
    x = first.inputs[0]
    if is_squared_first:
        base = base_of_square(x.made_by("Mul", "Pow")) if set(x.users) == {first, second} else None
        if base is None:
            return None
        x = base
    if first.op == "Split":
        return (x, first.attr("axis") % (a.rank or 1)) if set(first.outputs) == {a, b} else None
    box, other = _box(first), _box(second)
    if box is None or other is None:
        return None
    axes = [axis for axis, span in enumerate(box) if span != other[axis]]
    spans = sorted(span for span in (box[axes[0]], other[axes[0]]) if span) if len(axes) == 1 else []
    if len(spans) != 2 or sum(spans[0]) != spans[1][0]:
        return None
    box[axes[0]] = spans[0][0], 2 * spans[0][1]
    cuts = [(span[0], sum(span), axis) for axis, span in enumerate(box) if span]
    starts, ends, cut_axes = zip(*cuts, strict=True)
    return build.slice(x, starts, ends, cut_axes), axes[0]


def _box(node: Node) -> Box | None:
    shape = node.inputs[0].shape
    if node.op != "Slice" or shape is None or (cuts := listed_cuts(node)) is None:
        return None
    box: Box = [None] * len(shape)
    for cut in cuts:
        start, size = cut_span(cut, shape[cut.axis]) or (None, None)
        if cut.step != 1 or not isinstance(start, int) or not isinstance(size, int):
            return None
        box[cut.axis] = start, size
    return box


@FORMULAS.rule("Tanh")
def shorten_tanh_of_cubic(node: Node, build: Builder) -> Outcome:
    """`1 + tanh(a * (x + b * x * x * x))`, which runtimes do not fuse, becomes a Sigmoid in Horner's form."""
    gate, outer = node.output.sole_user("Add"), node.inputs[0].sole_producer("Mul")
    if gate is None or outer is None or node.output.dtype != dtypes.FLOAT:
        return None
    inner, linear = _with_number(outer)
    total = None if inner is None else inner.sole_producer("Add")
    if total is None or _with_number(gate)[1] != 1:
        return None
    for x, cube in operand_orders(total):
        cubic = _cubic_coefficient(cube, x)
        if cubic > 0 and all(is_tame(affine_of(factor, 0), x.dtype) for factor in (linear, cubic)):
            a, b, two = (build.const(number, x.dtype) for number in (2 * linear, 2 * linear * cubic, 2))
            slope = build.op("Add", build.op("Mul", build.op("Mul", x, x), b), a)
            return {gate.output: build.op("Mul", build.op("Sigmoid", build.op("Mul", slope, x)), two)}
    return None


def _with_number(node: Node) -> tuple[Value | None, float]:
    operands = with_constant(node)
    if operands is None or operands[1].scalar is None or not keeps_shape(operands[1], operands[0]):
        return None, 0
    return operands[0], operands[1].scalar


def _cubic_coefficient(value: Value, x: Value) -> float:
    """Return `b` where three Muls compute `b * x * x * x`, else 0."""
    factors, coefficient = [value], 1.0
    for _ in range(3):
        inner = next((factor for factor in factors if factor is not x), None)
        product = None if inner is None else inner.sole_producer("Mul")
        if inner is None or product is None:
            return 0
        factors.remove(inner)
        variable, number = _with_number(product)
        factors += product.inputs if variable is None else [variable]
        coefficient *= 1 if variable is None else number
    return coefficient if factors == [x] * 3 else 0


@FORMULAS.rule("Mul", "Div")
def absorb_reciprocal(node: Node, build: Builder) -> Outcome:
    """For floats, `a * (1 / b)` is `a / b`, and `a / (1 / b)` is `a * b`."""
    for a, inverse in operand_orders(node):
        b = _inverted(inverse)
        if b is not None:
            return build.op("Div" if node.op == "Mul" else "Mul", a, b)
    return None


def _inverted(value: Value) -> Value | None:
    node = value.sole_producer("Reciprocal", "Div")
    if node is None or value.dtype not in dtypes.FLOATS:
        return None
    if node.op == "Reciprocal":
        return node.inputs[0]
    one, x = node.inputs
    return x if is_filled_with(one, 1) and keeps_shape(one, x) else None
