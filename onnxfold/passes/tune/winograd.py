"""Winograd's minimal filtering: neighbouring results of a wide 1-D Conv share most of their products."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import polynomial

from onnxfold.ir import Array, Node
from onnxfold.passes.tune.lines import as_result, channels_last, read_line, rows_at
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass
from onnxfold.rewrite.rounding.learned import is_learned_bias, is_learned_layer

# Where the polynomials are evaluated, besides infinity. These are exact in binary; more would round too much.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_LONGEST_TILE = 4
# Below these, the transforms cost more than the products save.
_FEWEST_CHANNELS = 32
_FEWEST_POSITIONS = 16
_MOST_POSITIONS = 1 << 13  # Each takes up to 40 bytes in tables of indices.

PASS = define_pass(
    "winograd-conv",
    Phase.TUNE,
    "Compute wide 1-D Convs with up to 2.5 times fewer products, from weights of up to twice the size.",
    default=False,
)


@PASS.rule("Conv")
def conv_to_winograd(node: Node, build: Builder) -> Outcome:
    """A learned 1-D Conv with a bias, a fixed length and 3 to 7 adjacent taps becomes three MatMuls."""
    line, bias = read_line(node), node.input(2)
    if line is None or not line.length or not line.positions or (line.stride, line.dilation) != (1, 1):
        return None
    if not 3 <= line.taps <= len(_POINTS) or not _FEWEST_POSITIONS <= line.positions <= _MOST_POSITIONS:
        return None
    if min(line.channels, line.filters) < _FEWEST_CHANNELS or not line.is_dense:
        return None
    # A result takes on the rounding errors of its whole tile, so none may be exact, nor a silence's zero.
    if not is_learned_layer(node) or bias is None or not is_learned_bias(bias.const):
        return None
    channels, filters = line.channels, line.filters
    of_inputs, of_weights, of_products = _transforms(line.taps)
    tile, span = of_products.shape
    tiles = -(-line.positions // tile)
    weights = build.derive(
        lambda weight: np.tensordot(of_weights, weight.reshape(filters, channels, -1).T, 1),
        line.weight,
        shape=(span, channels, filters),
    )
    places = np.arange(span)[:, None] + np.arange(tiles) * tile - line.pads[0]
    x = rows_at(channels_last(line, build), places, line.length, build)
    x = build.op("MatMul", of_inputs.astype(np.float32), build.reshape(x, [0, span, tiles * channels]))
    x = build.op("MatMul", build.reshape(x, [0, span, tiles, channels]), weights)
    x = build.op("MatMul", of_products.astype(np.float32), build.reshape(x, [0, span, tiles * filters]))
    whole, rest = np.divmod(np.arange(line.positions), tile)
    x = rows_at(build.reshape(x, [0, tile * tiles, filters]), rest * tiles + whole, tile * tiles, build)
    return as_result(line, x, build)


def _transforms(taps: int) -> tuple[Array, Array, Array]:
    """Return the matrices B, G and A with which `A @ ((G @ filter) * (B @ inputs))` is a tile of results."""
    points = np.array(_POINTS[: taps + _LONGEST_TILE - 2], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    basis = [
        *(np.append(polynomial.polyfromroots(roots), 0) for roots in others),
        polynomial.polyfromroots(points),
    ]
    divisors = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return (
        np.array(basis),
        evaluation(taps) / np.array(divisors)[:, None],
        evaluation(len(points) + 2 - taps).T,
    )
