"""Run the passes of algebra, scales and layers with the clean-up ones alone, so that no other hides them."""

import numpy as np

from onnxfold.passes import algebra, layers, scales
from onnxfold.rewrite import Pass
from tests.support import check, operators, parse

DEFINED = [
    item
    for module in (algebra.definitions, scales.folding, layers.merging, layers.siblings)
    for item in vars(module).values()
]
ONLY = [
    *[item.name for item in DEFINED if isinstance(item, Pass)],
    *["remove-no-ops", "merge-twins", "fold-constants", "fold-batchnorm"],
]
AWKWARD = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5, 7, -300, 1e-30, 3e38], np.float32)


def becomes(expected, text, weights=None, *, opset=18, domains=(), only=ONLY, **options):
    """Assert equal outputs and these operators in any order; None expects those of the source."""
    model = parse(text, weights, opset=opset, domains=domains)
    result = check(model, only=only, **options)
    assert sorted(result.ops) == sorted(operators(model) if expected is None else expected.split())
    return result


def statistics(channels):
    rows = np.random.default_rng(channels).uniform(0.5, 2, (4, channels)).astype(np.float32)
    return dict(zip(["gamma", "beta", "mean", "var"], rows, strict=True))
