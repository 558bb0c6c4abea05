"""The matrices of Winograd's minimal filtering, from polynomials that are evaluated at a few points."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import polynomial

from onnxfold.ir import Array
from onnxfold.tuples import NamedTuple

TILE = 4  # Results that share their products.
# Besides infinity. These are exact in binary; more would round too much.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
MOST_TAPS = len(_POINTS) + 2 - TILE
AT_ONE = _POINTS.index(1)  # The product that each result takes once, so that a bias can join it.


class Transforms(NamedTuple):
    """`of_products @ ((of_weights @ filter) * (of_inputs @ inputs))` is a tile of results."""

    of_inputs: Array
    of_weights: Array
    of_products: Array
    opposites: dict[int, int]  # The products at the points p and -p, which enter as a sum or a difference.


def transforms(taps: int) -> Transforms:
    listed = _POINTS[: taps + TILE - 2]
    points = np.array(listed, np.float64)
    others = [np.delete(points, index) for index in range(len(points))]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    basis = [
        *(np.append(polynomial.polyfromroots(roots), 0) for roots in others),
        polynomial.polyfromroots(points),
    ]
    divisors = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return Transforms(
        np.array(basis),
        evaluation(taps) / np.array(divisors)[:, None],
        evaluation(TILE).T,
        {at: listed.index(-point) for at, point in enumerate(listed) if point > 0 and -point in listed},
    )
