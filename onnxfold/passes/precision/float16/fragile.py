"""Find the nodes that need float32: for what they compute, or for the range of their numbers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxfold.ir import Graph, Node, Tensor, Value, dtypes
from onnxfold.ops.traits import (
    EXTREMES,
    FLOAT_PRODUCTS,
    MEANS,
    MOVING,
    RANDOM,
    REDUCTIONS,
    ROUNDING,
    SHAPE_READERS,
    SOFTMAXES,
    SQUASHING,
    named,
)

# They sum many terms, square, index by a float, turn a last bit into a whole step, or name their type.
FRAGILE = RANDOM | ROUNDING | (REDUCTIONS - MEANS - EXTREMES) | named(
    """AffineGrid BitCast BlackmanWindow CastLike CumProd CumSum DFT DequantizeLinear Det
    DynamicQuantizeLinear Exp EyeLike GlobalLpPool GridSample HammingWindow HannWindow Log LpNormalization
    LpPool MaxRoiPool MeanVarianceNormalization MelWeightMatrix Mod NegativeLogLikelihoodLoss
    NonMaxSuppression OneHot Pow QLinearMatMul QuantizeLinear Range Reciprocal RoiAlign STFT
    SoftmaxCrossEntropyLoss Sqrt Upsample"""
)  # fmt: skip
_WIDENING = frozenset({"CumProd", "Exp", "Pow", "Reciprocal", "ReduceProd", "ReduceSumSquare"})
_NARROWING = SQUASHING | {"Log"}
# They ignore what a mask has pushed far down.
_SELECTING = _NARROWING | EXTREMES | SOFTMAXES | {"Exp", "ReduceLogSumExp", "TopK"}
_ADDEND = {"Attention": 3, "Gemm": 2}  # The input that is added to the product.
_MAX_SMALL_CONSTANT = 1024
FLOAT16_MAX = 65504.0
FLOAT16_SMALLEST_NORMAL = 2.0**-14
# Float16 still holds this to 0.4 %, and it lies just below the usual epsilon of 1e-5.
SMALLEST_EPSILON = 2.0**-17
# Real inputs go further than test inputs.
HEADROOM = 4
_NEAR_ONE = 2.0**-7  # Float16 holds a smaller distance from 1 to no better than 3 %.
_BOUNDING = frozenset({"Clip", "Dropout", "Max", "Min"})


def is_weight(value: Value) -> bool:
    tensor = value.const or value.stored
    return isinstance(tensor, Tensor) and tensor.dtype == dtypes.FLOAT and tensor.size > _MAX_SMALL_CONSTANT


def is_layer(node: Node) -> bool:
    """Tell whether float16 pays here: the node multiplies matrices or holds weights."""
    return node.op in FLOAT_PRODUCTS or (bool(node.op) and any(map(is_weight, node.inputs)))


def _computed_floats(node: Node) -> list[Value]:
    return [value for value in node.inputs if value.dtype == dtypes.FLOAT and value.const is None]


def mask_inputs(main: Graph, nodes: list[Node]) -> set[Value]:
    """Find the float inputs that no layer takes as data. Such masks may hold the lowest float."""
    if not any(is_layer(node) or node.op.endswith("Softmax") for node in nodes):
        return set()
    data: set[Value] = set()
    for node in reversed(nodes):
        feeds = node.op not in _SELECTING and not data.isdisjoint(node.outputs)
        takes = node.op in FLOAT_PRODUCTS or node.op.endswith("Normalization") or node.subgraphs
        if takes or feeds or (not node.op and node.graph.owner):
            addend = None if feeds and node.op == "Gemm" else _ADDEND.get(node.op)
            data.update(v for at, v in enumerate(node.inputs) if at != addend and v.dtype == dtypes.FLOAT)
    return {value for value in main.inputs if value.dtype == dtypes.FLOAT and value.stored is None} - data


def wide_arithmetic(nodes: list[Node], masks: set[Value]) -> set[Node]:
    """Follow squares, epsilons and masks up to the node that brings them back to an ordinary size.

    A run says little about them: they leave float16's range on a silent input, a loud one or a padded row.
    """
    found: set[Node] = set()
    wide = set(masks)
    for node in nodes:
        if node.op in SHAPE_READERS:
            continue
        if node.subgraphs or not node.op:
            if not wide.isdisjoint(node.inputs):
                wide.update(_handed_on(node))
        elif _widens(node) or not wide.isdisjoint(node.inputs):
            found.add(node)
            if not _narrows(node, wide):
                wide.update(value for value in node.outputs if value.dtype == dtypes.FLOAT)
    return found


def _handed_on(node: Node) -> list[Value]:
    if node.op:
        values = [value for body in node.subgraphs for value in body.inputs]
    else:
        values = node.graph.owner.outputs if node.graph.owner else []
    return [value for value in values if value.dtype == dtypes.FLOAT]


def _widens(node: Node) -> bool:
    is_square = node.op == "Mul" and node.inputs[0] is node.inputs[1]
    return is_square or node.op in _WIDENING or has_extreme_number(node)


def _narrows(node: Node, wide: set[Value]) -> bool:
    """A quotient by a wide value is a normalization, and so is a product with its inverse."""
    if node.op == "Div":
        return node.inputs[1] in wide and node.inputs[0].const is None
    if node.op == "Gemm":
        return node.input(2) not in wide
    if node.op == "Mul":
        return len(set(_computed_floats(node))) == 2 and any(map(_is_inverse, node.inputs))
    return node.op in _NARROWING or node.op in FLOAT_PRODUCTS or node.op.endswith("Normalization")


def _is_inverse(value: Value) -> bool:
    node = value.producer
    if node is None or node.op not in ("Div", "Pow"):
        return node is not None and node.op == "Reciprocal"
    return node.inputs[0].const is not None if node.op == "Div" else (node.inputs[1].scalar or 0) < 0


def exact_arithmetic(nodes: list[Node]) -> set[Node]:
    """Find the floats that count: sizes, positions and angles, of which float16 holds 2,048 at most."""
    exact: set[Node] = set()
    counted: set[Value] = set()
    for node in nodes:
        floats = _computed_floats(node)
        starts = node.op == "Range" or (
            node.op == "Cast" and node.inputs[0].dtype in (dtypes.INT32, dtypes.INT64)
        )
        if (starts or (floats and counted.issuperset(floats))) and not _multiplies_weights(node):
            exact.add(node)
            if node.op not in ("Sin", "Cos"):
                counted.update(node.outputs)
    return exact


def _multiplies_weights(node: Node) -> bool:
    return node.op in FLOAT_PRODUCTS and any(map(is_weight, node.inputs))


def input_arithmetic(nodes: list[Node]) -> set[Node]:
    """Find what is computed from the inputs before any layer. They may be pixels, times or indices.

    In a model without layers, that is only what leads to a fragile operator or to integers.
    """
    has_layers = any(map(is_layer, nodes))
    early: dict[Node, None] = {}
    for node in nodes:
        floats = _computed_floats(node)
        if not (node.subgraphs or is_layer(node) or node.attr("stash_type")) and all(
            value.producer in early if value.producer else value.graph.owner is None for value in floats
        ):
            early[node] = None
    found: set[Node] = set()
    for node in reversed(early):
        if node.op in SHAPE_READERS or not node.op:
            continue
        computes = node.op not in MOVING and node.op != "Cast" and has_layers
        is_sharp = node.op in FRAGILE or node.op in ("Sin", "Cos") or node.output.dtype not in dtypes.FLOATS
        feeds = any(reader in found for value in node.outputs for reader, _ in value.uses)
        if computes or is_sharp or feeds:
            found.add(node)
    return found


def fits(value: Value, measured: Mapping[Value, float]) -> bool:
    """A value that no run reached may be anything, unless nothing could be run."""
    tensor = value.const or value.stored
    if isinstance(tensor, Tensor):
        return _is_in_range(_largest_finite(tensor))
    return _is_in_range(measured[value]) if value in measured else not measured


def has_extreme_number(node: Node) -> bool:
    """Tell whether a constant or an attribute is an epsilon that would vanish, or close to an infinity."""
    tensors = [value.const for value in node.inputs] + list(node.attributes.values())
    floats = [item for item in tensors if isinstance(item, Tensor) and item.dtype == dtypes.FLOAT]
    if not all(_is_in_range(_largest_finite(tensor)) for tensor in floats):
        return True
    if node.op in _BOUNDING and any(map(_is_nearly_one, _scalars(node))):
        return True
    if node.op in ("Add", "Max") and any(0 < t.summary.min < SMALLEST_EPSILON for t in floats if t.size > 1):
        return True
    if node.op == "Div" and (divisor := node.inputs[1].array) is not None:
        return bool(((divisor != 0) & (np.abs(divisor) < FLOAT16_SMALLEST_NORMAL)).any())
    if node.op == "BatchNormalization" and (variance := node.inputs[4].const) is not None:
        return bool(variance.size and variance.summary.min + node.attr("epsilon") < SMALLEST_EPSILON)
    if node.attr("stash_type") == dtypes.FLOAT:  # The statistics and the epsilon stay float32.
        return False
    if node.op == "GroupNormalization":  # Without a stash type, it squares in the input's type.
        return True
    numbers = [abs(number) for number in node.attributes.values() if isinstance(number, float)]
    return any(0 < number < SMALLEST_EPSILON or FLOAT16_MAX < number < np.inf for number in numbers)


def _scalars(node: Node) -> list[float]:
    given = [*(value.scalar for value in node.inputs), *node.attributes.values()]
    return [number for number in given if isinstance(number, float)]


def _is_nearly_one(bound: float) -> bool:
    """A bound of `1 - epsilon` keeps `Log(1 - p)` finite, and float16 would lose the epsilon."""
    return 0 < 1 - abs(bound) < _NEAR_ONE


def _is_in_range(largest: float) -> bool:
    return largest * HEADROOM <= FLOAT16_MAX and not 0 < largest < FLOAT16_SMALLEST_NORMAL


def _largest_finite(tensor: Tensor) -> float:
    if tensor.all_finite:
        return float(tensor.max_abs)
    return max(float(np.abs(part[np.isfinite(part)]).max(initial=0)) for part in tensor.parts())
