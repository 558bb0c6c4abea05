"""Fold the preprocessing of a classical pipeline into its model."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.passes.algebra.definitions import PREPROCESSING
from onnxfold.passes.scales.scaling import can_centre_later, largest, limits_of
from onnxfold.rewrite import Builder, Outcome
from onnxfold.tuples import NamedTuple

_SCALER, _IMPUTER = "ai.onnx.ml::Scaler", "ai.onnx.ml::Imputer"
_TREES = ("ai.onnx.ml::TreeEnsembleClassifier", "ai.onnx.ml::TreeEnsembleRegressor")
_LINEAR = ("ai.onnx.ml::LinearClassifier", "ai.onnx.ml::LinearRegressor")
_TESTS = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
}
_INFINITY_BITS = 0x7F800000


class Columns(NamedTuple):
    """A run of a model's features, and the node that prepares them."""

    step: Node
    start: int
    width: int

    def numbers(self, name: str) -> Array | None:
        """Return an attribute with one finite float32 for each column."""
        given = np.array(self.step.attr(name, ()), np.float32)
        is_valid = given.size in (1, self.width) and np.isfinite(given).all()
        return np.broadcast_to(given, self.width) if is_valid else None


def _prepared_columns(model: Node, op: str) -> Iterator[Columns]:
    features = model.inputs[0]
    concat = features.sole_producer("Concat")
    is_joined = concat is not None and concat.attr("axis") in (1, -1)
    start = 0
    for part in concat.inputs if concat is not None and is_joined else [features]:
        if part.shape is None or len(part.shape) != 2 or not isinstance(count := part.shape[1], int):
            return
        step = part.sole_producer(op)
        if step is not None and step.inputs[0].dtype == dtypes.FLOAT:
            yield Columns(step, start, count)
        start += count


def _without(model: Node, columns: Columns, build: Builder, **changes: Array) -> dict[Value, Value]:
    features, raw = model.inputs[0], columns.step.inputs[0]
    if (concat := features.made_by("Concat")) is not None:
        raw = build.like(concat, *[raw if part is columns.step.output else part for part in concat.inputs])
    return dict(zip(model.outputs, build.like_all(model, raw, outputs=None, **changes), strict=True))


def _splits_on(trees: Node, columns: Columns) -> tuple[Array, Array, Array] | None:
    """Return the tree nodes that test these columns, with each one's column and kind of test."""
    modes, features = np.array(trees.attr("nodes_modes", ())), np.array(trees.attr("nodes_featureids", ()))
    thresholds = np.array(trees.attr("nodes_values", ()))
    if not len(modes) == len(features) == len(thresholds) > 0:
        return None
    features = features - columns.start
    (places,) = np.nonzero((modes != "LEAF") & (features >= 0) & (features < columns.width))
    if not np.isin(modes[places], list(_TESTS)).all() or not np.isfinite(thresholds[places]).all():
        return None
    return places, features[places], modes[places]


@PREPROCESSING.rule(*_TREES, exact=True)
def fold_scaler_into_trees(node: Node, build: Builder) -> Outcome:
    """Each threshold becomes the raw float at which the scaled feature crosses it, so no decision changes."""
    for columns in _prepared_columns(node, _SCALER):
        offset, scale, splits = columns.numbers("offset"), columns.numbers("scale"), _splits_on(node, columns)
        if offset is None or scale is None or splits is None or not (scale > 0).all():
            continue
        places, features, modes = splits
        thresholds = np.array(node.attr("nodes_values"), np.float32)
        is_inclusive = np.isin(modes, ["BRANCH_LEQ", "BRANCH_GT"])
        thresholds[places] = _crossings(thresholds[places], offset[features], scale[features], is_inclusive)
        if np.isfinite(thresholds[places]).all():
            return _without(node, columns, build, nodes_values=thresholds)
    return None


def _crossings(thresholds: Array, offset: Array, scale: Array, is_inclusive: Array) -> Array:
    """Bisect over all float32 for the last `x` scaled to at most a threshold, or the first to at least it."""
    below = np.full(len(thresholds), -_INFINITY_BITS, np.int64)
    above = -below
    while (above - below > 1).any():
        middle = (below + above) // 2
        with np.errstate(over="ignore", under="ignore"):
            scaled = (_nth_float(middle) - offset) * scale
        is_below = np.where(is_inclusive, scaled <= thresholds, scaled < thresholds)
        below, above = np.where(is_below, middle, below), np.where(is_below, above, middle)
    return _nth_float(np.where(is_inclusive, below, above))


def _nth_float(ranks: Array) -> Array:
    magnitudes = np.abs(ranks).astype(np.uint32).view(np.float32)
    return np.where(ranks < 0, -magnitudes, magnitudes)


@PREPROCESSING.rule(*_TREES, exact=True)
def fold_imputer_into_trees(node: Node, build: Builder) -> Outcome:
    """Each split sends a missing value the way that the imputed value would go."""
    for columns in _prepared_columns(node, _IMPUTER):
        if not np.isnan(columns.step.attr("replaced_value_float")):
            continue
        imputed, splits = columns.numbers("imputed_value_floats"), _splits_on(node, columns)
        if imputed is None or splits is None:
            continue
        places, features, modes = splits
        thresholds = np.array(node.attr("nodes_values"), np.float32)
        tracks = np.array(node.attr("nodes_missing_value_tracks_true") or [0] * len(thresholds))
        for mode, test in _TESTS.items():
            chosen = modes == mode
            tracks[places[chosen]] = test(imputed[features[chosen]], thresholds[places[chosen]])
        return _without(node, columns, build, nodes_missing_value_tracks_true=tracks)
    return None


@PREPROCESSING.rule(*_LINEAR)
def fold_scaler_into_linear_model(node: Node, build: Builder) -> Outcome:
    """The coefficients take the scale and the intercepts the offset, unless that would cancel."""
    for columns in _prepared_columns(node, _SCALER):
        offset, scale = columns.numbers("offset"), columns.numbers("scale")
        intercepts, width = np.array(node.attr("intercepts", ())), (node.inputs[0].shape or (0, 0))[1]
        coefficients = np.array(node.attr("coefficients"))
        if (
            offset is None
            or scale is None
            or not intercepts.size
            or coefficients.size != intercepts.size * width
        ):
            continue
        block = coefficients.reshape(len(intercepts), -1)[:, columns.start : columns.start + columns.width]
        if not can_centre_later(offset * scale.astype(float), largest(block), dtypes.FLOAT):
            continue
        if largest(scale) > limits_of(dtypes.FLOAT).magnitude:
            continue
        block *= scale
        return _without(
            node, columns, build, coefficients=coefficients, intercepts=intercepts - block @ offset
        )
    return None
