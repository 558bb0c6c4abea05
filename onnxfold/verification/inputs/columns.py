"""The columns of a tabular input, from the encoders, scalers and trees of `ai.onnx.ml` that read them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import AttributeProto, numpy_helper

from onnxfold.ir import Array, Node, Tensor, Value, dtypes
from onnxfold.ir.arrays import distinct
from onnxfold.ops.traits import RESHAPES
from onnxfold.tuples import NamedTuple
from onnxfold.verification.inputs.roles import small_constant

_CATEGORY_ATTRIBUTES = (
    "cats_strings", "cats_int64s", "keys_strings", "keys_int64s", "keys_floats", "keys_tensor",
    "classes_strings", "string_vocabulary", "int64_vocabulary", "pool_strings", "pool_int64s",
)  # fmt: skip
_KEEP_COLUMNS = RESHAPES | {"Identity", "Cast"}
_KEEP_WORDS = frozenset({"StringNormalizer", "Tokenizer"})


@dataclass
class Column:
    categories: list[Any] = field(default_factory=list)
    thresholds: Array = field(default_factory=lambda: np.empty(0))  # Sorted, and distinct.
    spread: tuple[float, float] | None = None  # A mean and a deviation.
    missing: list[Any] = field(default_factory=list)
    is_text: bool = False  # The categories are words of a longer text.

    def sample(self, count: int, random: np.random.Generator) -> Array | None:
        """Return values that meet each category and fall between all thresholds; None if nothing is known."""
        if self.categories:
            kinds = list(dict.fromkeys(self.categories))
            if self.is_text:
                return np.array([" ".join(random.choice(kinds, 12)) for _ in range(count)], object)
            values = np.resize(random.permutation(np.array(kinds, object)), count)
        elif (points := self.thresholds).size:
            margin = (np.ptp(points) or abs(points[0]) or 1) / 4
            edges = np.concatenate([[points[0] - margin], points, [points[-1] + margin]])
            low = np.resize(np.arange(len(edges) - 1), count) if count >= len(edges) else None
            low = random.integers(len(edges) - 1, size=count) if low is None else low
            values = edges[low] + random.uniform(0.1, 0.9, count) * (edges[low + 1] - edges[low])
        elif self.spread or self.missing:
            mean, deviation = self.spread or (0, 1)
            values = random.normal(mean, deviation, count)
        else:
            return None
        values = random.permutation(values)
        for missing in self.missing:
            values[random.random(count) < 0.08] = missing
        return values


class _Lane(NamedTuple):
    """Somewhere downstream, a position holds `scale * column + shift`."""

    column: Column
    scale: float = 1.0
    shift: float = 0.0


def columns_of(value: Value, width: int) -> list[Column]:
    """Follow each position on the last axis of an input. Shapes must have been inferred."""
    columns = [Column() for _ in range(width)]
    pending = [(value, dict(enumerate(map(_Lane, columns))))]
    for current, lanes in pending:
        for node, index in current.uses:
            if len(pending) < 1000 and (index == 0 or node.operator.name in ("Concat", "FeatureVectorizer")):
                _note(node, lanes)
                if moved := _moved(node, index, lanes):
                    pending.append((node.output, moved))
    return columns


def _note(node: Node, lanes: dict[int, _Lane]) -> None:
    op = node.operator.name
    if op.startswith("TreeEnsemble"):
        features, points = _splits(node)
        for position, (column, scale, shift) in lanes.items():
            ours = points[slice(*np.searchsorted(features, [position, position + 1]))]
            column.thresholds = distinct(column.thresholds, (ours - shift) / scale)
        return
    categories = [item for name in _CATEGORY_ATTRIBUTES for item in _listed(node, name)]
    if op == "CategoryMapper":
        categories = _listed(node, "cats_strings" if node.inputs[0].dtype == dtypes.STRING else "cats_int64s")
    for position, (column, scale, shift) in lanes.items():
        column.categories += categories
        column.is_text = column.is_text or op == "Tokenizer"
        if op == "Binarizer" and np.isfinite(point := node.attr("threshold")):
            column.thresholds = distinct(column.thresholds, np.array((point - shift) / scale))
        if op == "Imputer":
            kind = "float" if node.attr("imputed_value_floats") else "int64"
            column.missing = [node.attr(f"replaced_value_{kind}")]
        elif op == "Scaler" and (factor := _at(node, "scale", position, 1.0)):
            column.spread = ((_at(node, "offset", position, 0.0) - shift) / scale, abs(1 / factor / scale))


def _moved(node: Node, index: int, lanes: dict[int, _Lane]) -> dict[int, _Lane]:
    """Return where the lanes are in the node's output."""
    op = node.operator.name
    if op in _KEEP_COLUMNS or op in _KEEP_WORDS or op == "Imputer":
        return lanes
    if op == "Scaler":
        factors = {position: _at(node, "scale", position, 1.0) for position in lanes}
        return {
            p: _Lane(column, scale * factors[p], (shift - _at(node, "offset", p, 0.0)) * factors[p])
            for p, (column, scale, shift) in lanes.items()
            if factors[p]
        }
    if op in ("Concat", "FeatureVectorizer") and node.attr("axis", 1) != 0:
        widths = [value.shape[-1] if value.shape else None for value in node.inputs[:index]]
        start = sum(width for width in widths if isinstance(width, int))
        return (
            {start + p: lane for p, lane in lanes.items()} if all(isinstance(w, int) for w in widths) else {}
        )
    picked = small_constant(node.input(1))
    if picked is not None and (op == "ArrayFeatureExtractor" or (op == "Gather" and node.attr("axis") != 0)):
        return {new: lanes[old] for new, old in enumerate(picked.ravel().tolist()) if old in lanes}
    return {}


def _splits(node: Node) -> tuple[Array, Array]:
    """Return the splits' features, sorted, and thresholds. A forest has too many for lists."""
    given = {item.name: item for item in node.proto.attribute} if node.proto else {}

    def numbers(name: str) -> Array:
        item = given.get(f"nodes_{name}", AttributeProto())
        if item.HasField("t") and not item.t.external_data:
            return numpy_helper.to_array(item.t).ravel().astype(float)
        return np.fromiter(item.floats or item.ints, float)

    points = max(map(numbers, ("values", "values_as_tensor", "splits")), key=len)
    features, modes = numbers("featureids"), given.get("nodes_modes", AttributeProto()).strings
    if len(points) != len(features):
        return np.empty(0), np.empty(0)
    is_split = np.isfinite(points)
    if len(modes) == len(points):
        is_split &= np.fromiter(map(b"LEAF".__ne__, modes), bool)
    order = np.argsort(features[is_split])
    return features[is_split][order], points[is_split][order]


def _listed(node: Node, name: str) -> list[Any]:
    value = node.attributes.get(name, ())
    if isinstance(value, Tensor):
        is_in_file = value.header is not None and bool(value.header.external_data)
        return [] if is_in_file else list(value.numpy().ravel().tolist())
    return list(value)


def _at(node: Node, name: str, position: int, default: float) -> float:
    numbers = _listed(node, name)
    return float(numbers[position % len(numbers)]) if numbers else default
