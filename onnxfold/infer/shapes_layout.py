"""Shapes of operators that move data without picking from it."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.infer.elements import elements, elements_of, known_elements, listed, listed_numbers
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
from onnxfold.ir.dim import Poly, product, total
from onnxfold.ir.dim_bounds import at_least, differ, is_nonzero, zero_implies_zero
from onnxfold.ir.dim_math import ceil_div, floor_div, nonzero_or


@shape_rule("Reshape")
def reshape(node: Node, constraints: Constraints) -> Partial:
    source, target = node.inputs[0].shape, elements_of(node.inputs[1])
    if target.count(-1) > 1 or any(not isinstance(size, Poly) and size < -1 for size in target):
        raise CannotRunError
    sizes = [_requested(node, size, axis) for axis, size in enumerate(target)]
    if source is not None and sizes != list(target):
        _rule_out_copies(source, target, sizes, constraints)
    if source is not None and not node.attributes.get("allowzero"):
        for size in sizes[len(source) :]:
            if size is not None:
                constraints.nonzero(size)  # Here a 0 has nothing to copy.
    known = [size for size in sizes if size is not None]
    if -1 in target:
        # With a 0 among the other sizes, nothing would decide the missing one. Under `allowzero`
        # onnxruntime cancels the zeros instead, and people rely on that for empty batches.
        for size in known:
            if isinstance(size, Poly) and node.attributes.get("allowzero"):
                constraints.presumed += (size,)
            elif size != 0:
                constraints.nonzero(size)
    if source is None or len(known) < len(sizes) - 1:
        return sizes
    if len(known) == len(sizes):
        _require_equal_counts(source, known, constraints)
    elif -1 in target or all(map(is_nonzero, known)):
        had, asked = _cancelled(source, known)
        if isinstance(had, int) and isinstance(asked, int) and asked and had % asked:
            constraints.same(product(source), 0)  # Only an empty tensor can still be divided so.
        sizes[sizes.index(None)] = None if asked == 0 else constraints.quotient(had, asked)
    return sizes


def _requested(node: Node, size: Dim, axis: int) -> Dim | None:
    source = node.inputs[0].shape
    if size not in (source or ()) and not at_least(size, 0):  # A size need not show that it is one.
        return None
    if node.attributes.get("allowzero") or is_nonzero(size):
        return size
    if source is None:
        return None
    return nonzero_or(size, source[axis]) if axis < len(source) else size


def _rule_out_copies(source: Shape, target: Shape, sizes: list[Dim | None], constraints: Constraints) -> None:
    """A computed size cannot be 0 if that would leave the input empty and the output not."""
    doubtful = [axis for axis, size in enumerate(target) if isinstance(size, Poly) and sizes[axis] != size]
    if not doubtful or not all(size is not None and is_nonzero(size) for size in sizes):
        return
    for axis in doubtful:
        if zero_implies_zero(target[axis], product(source)):
            constraints.nonzero(target[axis])
            sizes[axis] = target[axis]


def _cancelled(first: Sequence[Dim], second: Sequence[Dim]) -> tuple[Dim, Dim]:
    """Multiply out two lists of sizes, leaving out those that they share."""
    left, right = list(first), []
    for size in second:
        if size in left:
            left.remove(size)
        else:
            right.append(size)
    return product(left), product(right)


def _require_equal_counts(source: Shape, target: Sequence[Dim], constraints: Constraints) -> None:
    had, asked = _cancelled(source, target)
    if had != asked:
        doubtful = product(size for size in target if size in source and not is_nonzero(size))
        constraints.same(had * doubtful, asked * doubtful)


@shape_rule("Flatten")
def flatten(node: Node, constraints: Constraints) -> Partial:
    shape, axis = node.inputs[0].shape, node.attr("axis")
    return [None, None] if shape is None else [product(shape[:axis]), product(shape[axis:])]


@shape_rule("Squeeze")
def squeeze(node: Node, constraints: Constraints) -> Partial:
    shape = shape_of(node.inputs[0])
    axes = {axis_in(axis, len(shape)) for axis in listed_numbers(node, "axes", 1)}
    if not axes:
        # Runtimes disagree on whether an empty list of axes means all of them.
        if any(dim != 1 and not differ(dim, 1) for dim in shape) or (node.input(1) and 1 in shape):
            return None
        return [dim for dim in shape if dim != 1]
    for axis in sorted(axes):
        constraints.same(shape[axis], 1)
    return [dim for axis, dim in enumerate(shape) if axis not in axes]


@shape_rule("Unsqueeze")
def unsqueeze(node: Node, constraints: Constraints) -> Partial:
    shape, axes = list(shape_of(node.inputs[0])), listed_numbers(node, "axes", 1)
    rank = len(shape) + len(axes)
    for axis in sorted(axis_in(axis, rank) for axis in axes):
        shape.insert(axis, 1)
    return shape


@shape_rule("Transpose")
def transpose(node: Node, constraints: Constraints) -> Partial:
    shape, order = node.inputs[0].shape, node.attr("perm")
    if shape is None:
        return [None] * len(order) if order else None
    if order is None:
        return shape[::-1]
    require_rank(shape, len(order))
    return [shape[axis] for axis in order]


@shape_rule("Concat")
def concat(node: Node, constraints: Constraints) -> Partial:
    shapes = [value.shape for value in node.inputs if value.shape is not None]
    complete, rank = len(shapes) == len(node.inputs), len(shapes[0])
    # onnxruntime skips an empty operand, and callers do pass empty caches of another batch size.
    if (not complete or len(set(map(len, shapes))) > 1) and any(0 in shape for shape in shapes):
        raise UnknownError
    axis = axis_in(node.attr("axis"), rank)
    for shape in shapes:
        require_rank(shape, rank)
    length = total(shape[axis] for shape in shapes) if complete else None
    if rank == 1:
        return [length]
    binding = [shape for shape in shapes if is_nonzero(shape[axis])]
    if not binding:
        agreed = [
            sizes[0] if complete and len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)
        ]
        return [*agreed[:axis], length, *agreed[axis + 1 :]]
    result = binding[0]
    for shape in binding[1:]:
        result = tuple(result[i] if i == axis else constraints.same(result[i], shape[i]) for i in range(rank))
    return replaced(result, axis, length)


@shapes_rule("Split")
def split(node: Node, constraints: Constraints) -> Sequence[Partial]:
    shape, count = shape_of(node.inputs[0]), len(node.outputs)
    axis = axis_in(node.attr("axis"), len(shape))
    sizes: Sequence[Dim | None]
    if (given := node.input(1)) is not None and given.shape != (0,):
        stored = given.const is not None and given.const.shape == (count,)
        sizes = given.const.numpy().tolist() if given.const and stored else elements(given) or [None] * count
    elif node.attr("split"):
        sizes = node.attr("split")
    elif node.version < 18:
        sizes = [floor_div(shape[axis], count)] * count
    else:
        piece = ceil_div(shape[axis], count)
        sizes = [*[piece] * (count - 1), shape[axis] - piece * (count - 1)]
    if len(sizes) != count:
        raise UnknownError
    return [replaced(shape, axis, size) for size in sizes]


def _require_sizes(sizes: Shape) -> Shape:
    if any(not isinstance(size, Poly) and size < 0 for size in sizes):
        raise CannotRunError
    return sizes


@shape_rule("Expand")
def expand(node: Node, constraints: Constraints) -> Partial:
    return constraints.broadcast([node.inputs[0].shape, elements_of(node.inputs[1])])


@shape_rule("Tile")
def tile(node: Node, constraints: Constraints) -> Partial:
    shape, repeats = shape_of(node.inputs[0]), elements(node.inputs[1])
    if repeats is None:
        return [None] * len(shape)
    require_rank(shape, len(repeats))
    _require_sizes(repeats)
    return [size * count for size, count in zip(shape, repeats, strict=True)]


@shape_rule("Pad")
def pad(node: Node, constraints: Constraints) -> Partial:
    shape = list(shape_of(node.inputs[0]))
    pads = listed(node, "pads", 1) if node.version < 11 else elements(node.inputs[1])
    axes = node.input(3)
    if pads is None or (axes is not None and known_elements(axes) is None):
        return [None] * len(shape)
    padded = range(len(shape)) if axes is None else listed_numbers(node, "axes", 3)
    require_rank(pads, 2 * len(padded))
    for axis, before, after in zip(padded, pads[: len(padded)], pads[len(padded) :], strict=True):
        shape[axis] = shape[axis] + before + after
    return shape


@shape_rule("DepthToSpace")
def depth_to_space(node: Node, constraints: Constraints) -> Partial:
    (batch, channels, height, width), block = shape_of(node.inputs[0]), node.attr("blocksize")
    return [batch, floor_div(channels, block * block), height * block, width * block]


@shape_rule("SpaceToDepth")
def space_to_depth(node: Node, constraints: Constraints) -> Partial:
    (batch, channels, height, width), block = shape_of(node.inputs[0]), node.attr("blocksize")
    return [batch, channels * block * block, floor_div(height, block), floor_div(width, block)]


@shape_rule("Shape")
def shape(node: Node, constraints: Constraints) -> Partial:
    dims = node.inputs[0].shape
    return [None if dims is None else len(dims[node.attr("start") : node.attr("end")])]


@shape_rule("Size SequenceLength OptionalHasElement")
def scalar(node: Node, constraints: Constraints) -> Partial:
    return ()


@shape_rule("ConstantOfShape")
def constant_of_shape(node: Node, constraints: Constraints) -> Partial:
    return _require_sizes(elements_of(node.inputs[0]))


@shape_rule("RandomNormal RandomUniform")
def random(node: Node, constraints: Constraints) -> Partial:
    return tuple(node.attr("shape"))


@shape_rule("Multinomial")
def multinomial(node: Node, constraints: Constraints) -> Partial:
    return [shape_of(node.inputs[0])[0], node.attr("sample_size")]


@shape_rule("OneHot")
def one_hot(node: Node, constraints: Constraints) -> Partial:
    dims: list[Dim | None] = list(shape_of(node.inputs[0]))
    depth = node.inputs[1]
    size = int(depth.scalar) if depth.scalar is not None else (elements(depth) or [None])[0]
    dims.insert(axis_in(node.attr("axis"), len(dims) + 1), size)
    return dims
