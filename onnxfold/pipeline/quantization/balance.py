"""Factors that move part of each channel's size from a product's activations into its weights.

Rounding errors grow with the norms of both sides. Their product is least where each channel is as large in
one as in the other.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxfold.ir import Array
from onnxfold.passes.precision.quantize.integers import column_powers
from onnxfold.passes.precision.quantize.layers import Layer

# Of the mean power. A channel that is silent in the samples may not be so on other inputs.
_ACTIVATION_FLOOR, _WEIGHT_FLOOR = 0.1, 0.01
_LEAST_GAIN = 1.05  # A smaller fall of the error is not worth a Mul.


def balance(layers: Mapping[str, Layer], powers: Mapping[str, Array]) -> dict[str, Array]:
    """Return the factors by layer. Layers with the same inputs get the same, and so share their integers."""
    groups: dict[frozenset[str], list[str]] = {}
    for name, layer in layers.items():
        inputs = frozenset(read.node.inputs[0].name for read in layer.products())
        if inputs and inputs <= powers.keys():
            groups.setdefault(inputs, []).append(name)
    found: dict[str, Array] = {}
    for inputs, names in groups.items():
        activations = [powers[name] for name in sorted(inputs)]
        weights = [_weight_powers(layers[name]) for name in names]
        if len({len(each) for each in activations + weights}) == 1:  # A grouped Conv has other channels.
            factors = _factors(_pooled(activations, _ACTIVATION_FLOOR), _pooled(weights, _WEIGHT_FLOOR))
            found |= {} if factors is None else dict.fromkeys(names, factors)
    return found


def _weight_powers(layer: Layer) -> Array:
    weight = layer.tensor.numpy()
    return column_powers(weight if layer.input_axis else weight.T)


def _pooled(powers: list[Array], floor: float) -> Array:
    return np.asarray(np.mean([each / (each.mean() or 1) for each in powers], axis=0) + floor)


def _factors(activations: Array, weights: Array) -> Array | None:
    gain = np.sqrt(activations.sum() * weights.sum()) / np.sqrt(activations * weights).sum()
    factors = (weights / activations) ** 0.25
    # None is above 1, so no activation overflows.
    return np.asarray(factors / factors.max(), np.float32) if gain > _LEAST_GAIN else None
