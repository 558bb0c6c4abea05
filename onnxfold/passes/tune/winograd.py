"""Winograd's minimal filtering along one axis: neighbouring results of a Conv share most of their products.

Each step but the last is a Conv or elementwise, so a runtime keeps its layout for images and its best
kernels. The file holds the weights as they were, and a runtime transforms them as it loads.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.accessors import Window
from onnxfold.passes.common.weights import is_recentred
from onnxfold.passes.tune.lines import Line, read_line, read_window
from onnxfold.passes.tune.toom_cook import AT_ONE, MOST_TAPS, TILE, Transforms, transforms
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass
from onnxfold.rewrite.rounding.learned import is_learned_layer
from onnxfold.tuples import NamedTuple

_FEWEST_TAPS = 3
_MOST_TAPS = 256  # The matrix that transforms the weights grows with the square.
_PASSES_OVER_RESULT = 3  # The input takes one.


@dataclass(frozen=True)
class WinogradOptions:
    min_saving: int = field(
        default=36, metadata={"help": "The fewest products to save for each element that is moved."}
    )


PASS = define_pass(
    "winograd-conv",
    Phase.TUNE,
    "Compute Convs of many channels with 2 to 2.5 times fewer products. Their weights take twice the memory.",
    default=False,
    options=WinogradOptions,
)


class _Tiling(NamedTuple):
    """A 2-D Conv whose taps along `axis` are adjacent, and whose stride there is 1."""

    conv: Node  # For its groups and its bias.
    weight: Value
    window: Window
    axis: int  # 0 runs down the columns, and 1 along the rows.


@PASS.rule("Conv")
def conv_to_winograd(node: Node, build: Builder) -> Outcome:
    """A learned 1-D or 2-D Conv with 3 or more taps and a stride of 1 along an axis becomes smaller Convs."""
    weight, window = node.inputs[1].const, read_window(node)
    if weight is None or window is None or weight.dtype != dtypes.FLOAT or build.opset < 7:
        return None
    line = read_line(node)
    if not (_suits_line(line, build) if line else _suits_image(node, window, build)):
        return None
    if not weight.all_finite or build.target.needs_constant(node, 1):
        return None
    # A result takes on the rounding errors of its whole tile, so none may be exact.
    if not is_learned_layer(node) or is_recentred(node.output):
        return None
    return _along_line(line, build) if line else _down_image(node, window, build)


def _suits_image(conv: Node, window: Window, build: Builder) -> bool:
    if len(window.sizes) != 2 or (window.strides[0], window.dilations[0]) != (1, 1):
        return False
    height = _fixed_size(conv.inputs[0], 2)
    return _pays(conv, window.sizes[0], None if height is None else height + _gain_in_rows(window), 1, build)


def _suits_line(line: Line, build: Builder) -> bool:
    is_spellable = line.stride == 1 and (line.dilation == 1 or build.opset >= 11)
    return is_spellable and _pays(line.conv, line.taps, line.positions, line.dilation, build)


def _gain_in_rows(window: Window) -> int:
    return window.pads[0] + window.pads[2] - window.sizes[0] + 1


def _down_image(conv: Node, window: Window, build: Builder) -> Value | None:
    x, weight = conv.inputs[:2]
    rows = _results(_Tiling(conv, weight, window, 0), x, build)
    shape = build.op("Mul", build.op("Shape", rows[0]), [0, 0, TILE, 1])
    return _cut(build.reshape(build.concat(rows, 3), shape), x, _gain_in_rows(window), build)


def _along_line(line: Line, build: Builder) -> Value | None:
    """Positions that lie a dilation apart form a row, along which the taps are adjacent."""
    x = build.squeeze(line.conv.inputs[0], line.idle)
    if line.dilation == 1:
        image, pads = build.unsqueeze(x, [2]), (0, line.pads[0], 0, line.pads[1])
    else:
        image, pads = _dealt(x, line, build), (0, 0, 0, 0)
    shape = (line.filters, line.channels, 1, line.taps)
    weight = build.derive(lambda array: array.reshape(shape), line.weight, shape=shape)
    results = _results(_Tiling(line.conv, weight, Window(shape[2:], pads, (1, 1), (1, 1)), 1), image, build)
    tiles = build.transpose(build.concat(results, 2), (0, 1, 3, 2))
    length = build.op("Mul", _size(tiles, 2, build), [TILE * line.dilation])
    joined = build.reshape(tiles, build.concat([build.const([0, 0]), length], 0))
    result = _cut(joined, x, sum(line.pads) - line.reach + 1, build)
    return result and build.unsqueeze(result, line.idle)


def _dealt(x: Value, line: Line, build: Builder) -> Value:
    """Stage the padded input as [batch, channels, position % dilation, position // dilation]."""
    length, step = _size(x, 2, build), build.const([line.dilation])
    columns = build.op("Div", build.op("Add", length, [sum(line.pads) + line.dilation - 1]), step)
    after = build.op("Sub", build.op("Mul", columns, step), build.op("Add", length, [line.pads[0]]))
    padded = build.op("Pad", x, build.concat([build.const([0, 0, line.pads[0], 0, 0]), after], 0))
    folded = build.reshape(padded, build.concat([build.const([0, 0]), columns, step], 0))
    return build.transpose(folded, (0, 1, 3, 2))


def _pieces(taps: int) -> tuple[int, int]:
    """Return the number and the length of the pieces of a kernel. They lie a tile apart, to share inputs."""
    return (1, taps) if taps <= MOST_TAPS else (-(-taps // TILE), TILE)


def _pays(conv: Node, taps: int, positions: int | None, dilation: int, build: Builder) -> bool:
    """Weigh the products that one position saves against the passes over its channels."""
    weight, block = conv.inputs[1].const, TILE * dilation
    if weight is None or not _FEWEST_TAPS <= taps <= _MOST_TAPS:
        return False
    if positions is not None and positions <= block:
        return False
    count, length = _pieces(taps)
    waste = 1 if positions is None else -(-positions // block) * block / positions
    saved = weight.size * (1 - waste * count * (length + TILE - 1) / TILE / taps)
    filters, channels = weight.shape[0], weight.shape[1] * conv.attr("group")
    moved = channels * (1 if dilation == 1 else 3) + filters * _PASSES_OVER_RESULT
    return bool(saved > 0 and saved >= moved * build.context.options(WinogradOptions).min_saving)


def _results(tiling: _Tiling, x: Value, build: Builder) -> list[Value]:
    """Stage the first result of every tile, then the second, and so on."""
    conv, weight, window, axis = tiling
    taps, channels = window.sizes[axis], (weight.static_shape or ())[1] * conv.attr("group")
    count, length = _pieces(taps)
    matrices = transforms(length)
    before, after = window.pads[axis], window.pads[axis + 2] + count * length - taps + TILE - 1
    # The other axis is padded late, which is faster, unless it may be empty: a Conv refuses to give that.
    sides = window.pads[1 - axis :: 2]
    (left, right), late = ((0, 0), sides) if _fixed_size(x, 3 - axis) else (sides, (0, 0))

    def along(size: int, across: int = 1) -> list[int]:
        return [across, size] if axis else [size, across]

    build.freeze()  # Else other passes would respell these Convs in turn, or round them to float16.
    products = []
    for index, piece in enumerate(_transformed(weight, axis, matrices, build)):
        factors = matrices.of_inputs[index]
        used = np.flatnonzero(factors)
        first, end = min(int(used[0]), before), int(used[-1]) + 1
        mixed = build.op(
            "Conv",
            x,
            np.tile(factors[first:end].astype(np.float32).reshape(along(-1)), (channels, 1, 1, 1)),
            group=channels,
            kernel_shape=along(end - first),
            strides=along(TILE),
            pads=[*along(before - first, left), *along(after - len(factors) + end, right)],
        )
        products.append(
            build.like(
                conv,
                mixed,
                piece,
                conv.input(2) if index == AT_ONE else None,
                auto_pad=None,
                kernel_shape=along(count, window.sizes[1 - axis]),
                strides=window.strides,
                dilations=window.dilations,
                pads=[*along(0, late[0]), *along(0, late[1])],
            )
        )
    results = _combined(products, matrices, build)
    build.freeze(False)
    return results


def _transformed(weight: Value, axis: int, matrices: Transforms, build: Builder) -> list[Value]:
    """Stage the weights for each point, with one tap for each piece of the kernel."""
    taps = (weight.static_shape or ())[axis + 2]
    count, points = _pieces(taps)[0], len(matrices.of_weights)
    blocks = np.einsum("pt,ab->pabt", matrices.of_weights, np.eye(count))
    matrix: Array = blocks.reshape(points * count, -1)[:, :taps].astype(np.float32)
    product = build.op("MatMul", weight, matrix.T.copy()) if axis else build.op("MatMul", matrix, weight)
    return build.split(product, [count] * points, axis + 2)


def _combined(products: list[Value], matrices: Transforms, build: Builder) -> list[Value]:
    """Stage `of_products @ products`."""
    even, odd = dict(enumerate(products)), dict(enumerate(products))
    for at, opposite in matrices.opposites.items():
        pair = products[at], products[opposite]
        even[at], odd[at] = build.op("Add", *pair), build.op("Sub", *pair)
        del even[opposite], odd[opposite]
    results = []
    for power, factors in enumerate(matrices.of_products):
        terms = [
            term if factors[at] == 1 else build.op("Mul", term, build.const(factors[at], dtypes.FLOAT))
            for at, term in (odd if power % 2 else even).items()
            if factors[at]
        ]
        results.append(reduce(partial(build.op, "Add"), terms))
    return results


def _cut(whole: Value, x: Value, change: int, build: Builder) -> Value | None:
    """Drop what the last tile has too much of: on axis 2, the result has the size of `x` plus `change`."""
    if (size := _fixed_size(x, 2)) is not None:
        return (
            whole if _fixed_size(whole, 2) == size + change else build.slice(whole, [0], [size + change], [2])
        )
    if not build.has("Compress"):
        return None
    end = build.op("Add", _size(x, 2, build), [change])
    if build.opset >= 10:
        return build.op("Slice", whole, [0], end, [2])
    ones = build.op("Expand", build.const(1, dtypes.FLOAT), end)
    return build.op("Compress", whole, build.cast(ones, dtypes.BOOL), axis=2)


def _fixed_size(x: Value, axis: int) -> int | None:
    size = x.shape[axis] if x.shape is not None and len(x.shape) > axis else None
    return size if isinstance(size, int) else None


def _size(x: Value, axis: int, build: Builder) -> Value:
    return build.op("Gather", build.op("Shape", x), [axis])
