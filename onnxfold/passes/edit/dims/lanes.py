"""The axes along which a node does the same work on each slice, across all its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from onnxfold.ir import Node
from onnxfold.ops import traits
from onnxfold.ops.accessors import is_training, pad_amounts, permutation, resize_scales
from onnxfold.ops.axes import acted_axes
from onnxfold.ops.traits import MICROSOFT, ML, named
from onnxfold.passes.edit.dims.editor import BakedError, shape_of
from onnxfold.tuples import NamedTuple


class Lane(NamedTuple):
    """One axis of each operand listed and of each output. The other operands serve all slices alike."""

    inputs: dict[int, int]  # By position. An axis below 0 lies before the first of an operand of lower rank.
    outputs: tuple[int, ...]
    broadcast: frozenset[int] = frozenset()  # The operands whose axis may have size 1.


_Rule = Callable[[Node], Iterable[Lane]]
_RULES: dict[str, _Rule] = {}


def lanes_of(node: Node) -> list[Lane] | None:
    """Return None for an operator that has no rule. Raises BakedError where a rank or an axis is unknown."""
    rule = _RULES.get(node.op)
    return None if rule is None else list(rule(node))


def known_lanes(node: Node) -> list[Lane]:
    """Return none where they are not known."""
    try:
        return lanes_of(node) or []
    except BakedError:
        return []


def _rule(*groups: Iterable[str]) -> Callable[[_Rule], _Rule]:
    def add(function: _Rule) -> _Rule:
        _RULES.update({op: function for group in groups for op in group})
        return function

    return add


def _rank(node: Node, index: int = 0) -> int:
    return len(shape_of(node.inputs[index]))


def _given(node: Node, indices: Iterable[int]) -> list[int]:
    return [index for index in indices if node.input(index) is not None]


def _alike(node: Node, axes: Iterable[int], operands: Sequence[int] = (0,)) -> list[Lane]:
    return [Lane(dict.fromkeys(_given(node, operands), axis), (axis,) * len(node.outputs)) for axis in axes]


def _other_axes(node: Node, acted: Iterable[int] | None) -> list[int]:
    if acted is None:
        raise BakedError("works along axes that are not known")
    rank = _rank(node)
    return sorted(set(range(rank)) - {axis % rank for axis in acted})


def _broadcast(node: Node, operands: Iterable[int], rank: int, count: int | None = None) -> list[Lane]:
    """Return the first lanes of operands that are aligned at their last axis."""
    ranks = {index: _rank(node, index) for index in _given(node, operands)}
    return [
        Lane(
            {i: axis - rank + own for i, own in ranks.items()}, (axis,) * len(node.outputs), frozenset(ranks)
        )
        for axis in range(rank if count is None else count)
    ]


@_rule(traits.BROADCASTING, named("PRelu StringConcat"), named("BiasGelu FastGelu", MICROSOFT))
def _elementwise(node: Node) -> list[Lane]:
    operands = _given(node, range(len(node.inputs)))
    return _broadcast(node, operands, max(_rank(node, index) for index in operands))


@_rule(named("QLinearAdd QLinearMul", MICROSOFT))
def _quantized_elementwise(node: Node) -> list[Lane]:
    return _broadcast(node, (0, 3), max(_rank(node), _rank(node, 3)))


@_rule(
    traits.UNARY,
    named("Bernoulli BitCast CastLike Dropout Identity RandomNormalLike RandomUniformLike RegexFullMatch"),
    named("Gelu QLinearLeakyRelu QLinearSigmoid QuickGelu", MICROSOFT),
)
def _unary(node: Node) -> list[Lane]:
    return _alike(node, range(_rank(node)))


@_rule(traits.QUANTIZE, traits.DEQUANTIZE)
def _quantization(node: Node) -> list[Lane]:
    if node.attr("block_size"):
        return _alike(node, _other_axes(node, [node.attr("axis")]), (0, 1, 2))
    is_per_axis = shape_of(node.inputs[1]) not in ((), (1,))
    return _alike(node, _other_axes(node, [node.attr("axis", 1)] * is_per_axis))


@_rule(named("Expand"))
def _expand(node: Node) -> list[Lane]:
    return _broadcast(node, [0], len(shape_of(node.output)))


@_rule(named("Transpose"))
def _transpose(node: Node) -> list[Lane]:
    order = permutation(node) or range(_rank(node))
    return [Lane({0: source}, (axis,)) for axis, source in enumerate(order)]


@_rule(traits.SOFTMAXES, traits.LAYER_NORMS, named("CumSum LpNormalization Slice Split"))
def _along_axes(node: Node) -> list[Lane]:
    return _alike(node, _other_axes(node, acted_axes(node)))


@_rule(named("TopK ::LayerNormalization ::SimplifiedLayerNormalization"))
def _along_axis(node: Node) -> list[Lane]:
    axis = node.attr("axis", -1) % _rank(node)
    return _alike(node, _other_axes(node, [axis]) if node.op == "TopK" else range(axis))


@_rule(named("Concat"))
def _concat(node: Node) -> list[Lane]:
    return _alike(node, _other_axes(node, [node.attr("axis")]), range(len(node.inputs)))


@_rule(named("Pad"))
def _pad(node: Node) -> list[Lane]:
    rank, pads = _rank(node), node.inputs[1].symbolic if node.input(1) and not node.input(3) else None
    amounts = pad_amounts(node) or pads
    if amounts is None:
        raise BakedError("works along axes that are not known")
    return _alike(node, [axis for axis in range(rank) if amounts[axis] == amounts[axis + rank] == 0])


@_rule(named("Tile"))
def _tile(node: Node) -> list[Lane]:
    repeats = node.inputs[1].ints or node.inputs[1].symbolic or ()
    return _alike(node, [axis for axis, count in enumerate(repeats) if count == 1])


@_rule(traits.REDUCTIONS, traits.ARG_REDUCTIONS)
def _reduction(node: Node) -> list[Lane]:
    does_nothing = node.attr("noop_with_empty_axes") and node.ints("axes", 1) == []
    kept = _other_axes(node, [] if does_nothing else acted_axes(node))
    return [Lane({0: axis}, (axis if node.attr("keepdims") else place,)) for place, axis in enumerate(kept)]


@_rule(named("Trilu Det"), named("MatMulNBits", MICROSOFT))
def _on_last_axes(node: Node) -> list[Lane]:
    return _alike(node, range(_rank(node) - (1 if node.operator.name == "MatMulNBits" else 2)))


@_rule(named("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT))
def _skip_normalization(node: Node) -> list[Lane]:
    return _broadcast(node, (0, 1), _rank(node), _rank(node) - 1)


@_rule(
    traits.GLOBAL_POOLS,
    traits.POOLS,
    named(
        """BatchNormalization Col2Im Conv ConvInteger ConvTranspose DepthToSpace GroupNormalization
        InstanceNormalization LRN Multinomial QLinearConv STFT SpaceToDepth"""
    ),
    named("QLinearAveragePool QLinearGlobalAveragePool", MICROSOFT),
    named(
        """Binarizer Imputer LinearClassifier LinearRegressor Normalizer OneHotEncoder SVMClassifier
        SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap""",
        ML,
    ),
)
def _batch_first(node: Node) -> list[Lane]:
    if node.op == "BatchNormalization":
        return [] if is_training(node) else _alike(node, _other_axes(node, [1] if _rank(node) > 1 else []))
    if node.op == "MaxPool" and node.used_output(1):  # Its indices count through the whole batch.
        return []
    return _alike(node, [0] if _rank(node) > 1 else [])


@_rule(named("DFT"))
def _fourier(node: Node) -> list[Lane]:
    given = node.input(2)
    axis = node.attr("axis", -2) if given is None else given.scalar
    return _alike(node, _other_axes(node, None if axis is None else [axis, -1]))


@_rule(named("DeformConv GridSample"), named("FusedConv", MICROSOFT))
def _batch_first_operands(node: Node) -> list[Lane]:
    return _alike(node, [0], {"DeformConv": (0, 2, 4), "GridSample": (0, 1)}.get(node.op, (0, 3)))


@_rule(named("DynamicQuantizeLinear"))
def _none(node: Node) -> list[Lane]:
    return []


@_rule(named("Resize Upsample"))
def _resize(node: Node) -> list[Lane]:
    before, after, scales = shape_of(node.inputs[0]), shape_of(node.output), resize_scales(node)
    axes = [axis % len(before) for axis in node.attr("axes") or range(len(before))]
    if scales:
        return _alike(
            node, _other_axes(node, [a for a, scale in zip(axes, scales, strict=True) if scale != 1])
        )
    is_plain = node.attr("keep_aspect_ratio_policy", "stretch") == "stretch"
    # Kernels interpolate only along the last axes, so the first alone is sure to be left as it is.
    return _alike(node, _other_axes(node, [a for a in axes if a or not is_plain or before[a] != after[a]]))


@_rule(named("MatMul MatMulInteger QLinearMatMul"), named("MatMulIntegerToFloat", MICROSOFT))
def _matmul(node: Node) -> list[Lane]:
    second = 3 if node.op == "QLinearMatMul" else 1
    left, right = _rank(node), _rank(node, second)
    stacked = max(left, right, 2) - 2
    lanes = _broadcast(node, [i for i in (0, second) if _rank(node, i) > 1], stacked + 2, stacked)
    rows = [Lane({0: left - 2}, (stacked,))] * (left > 1)
    return lanes + rows + [Lane({second: right - 1}, (stacked + len(rows),))] * (right > 1)


@_rule(named("Gemm"))
def _gemm(node: Node) -> list[Lane]:
    if _rank(node) != 2:
        raise BakedError("has an operand that is no matrix")
    own = ({0: node.attr("transA")}, {1: 1 - node.attr("transB")})
    return [
        lane._replace(inputs=own[axis] | lane.inputs) for axis, lane in enumerate(_broadcast(node, [2], 2))
    ]


@_rule(named("Einsum"))
def _einsum(node: Node) -> Iterable[Lane]:
    given, arrow, wanted = node.attr("equation").replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        wanted = "." + "".join(
            sorted(label for label in given if label.isalpha() and given.count(label) == 1)
        )
    ranks = [*(_rank(node, index) for index in range(len(node.inputs))), len(shape_of(node.output))]
    *terms, result = (
        _labels(term, rank) for term, rank in zip([*given.split(","), wanted], ranks, strict=True)
    )
    for axis, label in enumerate(result):
        if all(term.count(label) < 2 for term in terms):
            inputs = {index: term.index(label) for index, term in enumerate(terms) if label in term}
            yield Lane(inputs, (axis,), frozenset(inputs))


def _labels(term: str, rank: int) -> list[str]:
    """Number the axes of an ellipsis from its end."""
    head, _, tail = term.partition(".")
    return [*head, *map(str, range(rank - len(head) - len(tail), 0, -1)), *tail]


@_rule(named("Gather"))
def _gather(node: Node) -> list[Lane]:
    axis, count = node.attr("axis") % _rank(node), _rank(node, 1)
    data = [Lane({0: a}, (a + (count - 1) * (a > axis),)) for a in _other_axes(node, [axis])]
    return data + [Lane({1: index}, (axis + index,)) for index in range(count)]


@_rule(named("GatherElements ScatterElements Scatter"))
def _by_elements(node: Node) -> list[Lane]:
    data, indices, axis = shape_of(node.inputs[0]), shape_of(node.inputs[1]), node.attr("axis") % _rank(node)
    lanes = _alike(node, [a for a in _other_axes(node, [axis]) if data[a] == indices[a]], (0, 1, 2))
    return lanes + _alike(node, [axis] * (node.op == "GatherElements"), [1])


@_rule(named("GatherND"))
def _gather_nd(node: Node) -> list[Lane]:
    shared, (*picks, depth) = node.attr("batch_dims", 0), shape_of(node.inputs[1])
    if not isinstance(depth, int):
        raise BakedError("indexes a number of axes that is not known")
    data = [Lane({0: a}, (a - shared - depth + len(picks),)) for a in range(shared + depth, _rank(node))]
    return _alike(node, range(shared), (0, 1)) + _alike(node, range(shared, len(picks)), [1]) + data


@_rule(named("ScatterND"))
def _scatter_nd(node: Node) -> list[Lane]:
    *picks, depth = shape_of(node.inputs[1])
    if not isinstance(depth, int):
        raise BakedError("indexes a number of axes that is not known")
    return [Lane({0: a, 2: a - depth + len(picks)}, (a,)) for a in range(depth, _rank(node))]


@_rule(named("OneHot"))
def _one_hot(node: Node) -> list[Lane]:
    new = node.attr("axis") % (_rank(node) + 1)
    return [Lane({0: axis}, (axis + (axis >= new),)) for axis in range(_rank(node))]


@_rule(named("ReverseSequence"))
def _reverse_sequence(node: Node) -> list[Lane]:
    return [Lane({0: node.attr("batch_axis"), 1: 0}, (node.attr("batch_axis"),))]


@_rule(traits.RECURRENT)
def _recurrent(node: Node) -> list[Lane]:
    axis = 0 if node.attr("layout") else 1
    inputs = {index: 0 if index == 4 else axis for index in _given(node, (0, 4, 5, 6))}
    return [Lane(inputs, (2 * axis, axis, axis)[: len(node.outputs)])]


@_rule(named("Attention"))
def _attention(node: Node) -> list[Lane]:
    inputs = {index: _rank(node, 3) - 4 if index == 3 else 0 for index in _given(node, range(7))}
    return [Lane(inputs, (0,) * len(node.outputs), frozenset({3}))]


# The operands that start with the batch, and the one among them that may broadcast.
_VENDOR_OPERANDS = {
    "Attention": ((0, 3, 5), 5),
    "EmbedLayerNormalization": ((0, 1, 7, 8), 8),
    "GroupQueryAttention": ((0, 1, 2, 3, 4, 5, 9, 10), 10),
    "MultiHeadAttention": ((0, 1, 2, 4, 5, 6, 7), 5),
}


@_rule(named(" ".join(_VENDOR_OPERANDS), MICROSOFT))
def _vendor_layer(node: Node) -> list[Lane]:
    operands, broadcast = _VENDOR_OPERANDS[node.operator.name]
    inputs, outputs = dict.fromkeys(_given(node, operands), 0), [0] * len(node.outputs)
    if node.operator.name == "Attention":  # Its cache stacks keys and values before the batch.
        inputs |= dict.fromkeys(_given(node, [4]), 1)
        outputs[1:] = [1] * len(outputs[1:])
    return [Lane(inputs, tuple(outputs), frozenset({broadcast}))]


@_rule(named("RotaryEmbedding"))
def _rotary_embedding(node: Node) -> list[Lane]:
    return _alike(node, [0], (0, 3) if node.input(3) else (0, 1, 2))
