"""Move a scale and a shift towards the inputs, until constants on the way have absorbed them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxfold.ir import Node, Value
from onnxfold.passes.common.affine import Affine, affine_of
from onnxfold.passes.common.fusions import is_fused_factor
from onnxfold.passes.common.ranges import as_clamp
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.scales import absorbing
from onnxfold.passes.scales.commuting import (
    COMMUTING,
    MOVES,
    carried,
    cut,
    is_same_for_all_pieces,
    is_wide,
    pieces_of,
    side_by_side,
)
from onnxfold.passes.scales.scaling import (
    AFFINE_OPERATORS,
    IDENTITY,
    ONE,
    as_one_node,
    has_extreme_factor,
    is_half,
    joined,
    largest,
    limits_of,
    read_affine,
    shift_before_scale,
)
from onnxfold.rewrite import Builder

_MAX_VISITS = 40
_MAX_READERS = 3
# Each step of a recurrence would else rebuild a score of earlier ones, to save one node.
_MAX_NESTED_FORKS = 4
_PASSED = COMMUTING | {
    *absorbing.LAYERS, *absorbing.NORMS, *AFFINE_OPERATORS, "Clip", "Concat", "HardSigmoid", "MatMul",
    "Split",
}  # fmt: skip

Edge = tuple[Node, int]


def may_absorb_backward(value: Value) -> bool:
    """Refuse, without reading a constant, where the search would end at its first steps."""
    for _ in range(_MAX_VISITS):
        node = value.producer
        if node is None or node.op not in _PASSED or len(value.uses) > 1:
            return value.const is not None
        if node.op not in COMMUTING or node.op == "Gather":
            break
        value = node.inputs[0]
    return True


def absorb_backward(
    reader: Node, index: int, affine: Affine, build: Builder
) -> tuple[Value, dict[Value, Value]] | None:
    """Stage a node's input with `affine` applied, using no more nodes than computed it before.

    Also returns the other values that must be replaced for the old nodes to die.
    """
    search = _Search(reader, build)
    result = search.into(reader, index, affine)
    return (result, search.siblings) if result is not None and search.is_closed() else None


class _Search:
    """A depth-first search. Where paths fork, as in a rotary embedding, they may meet in a value again."""

    def __init__(self, root: Node, build: Builder) -> None:
        self._build = build
        self._graph = root.graph
        self._visits = 0
        self._forks = 0
        self._results: dict[Value, tuple[Affine, Value]] = {}
        self._edges: dict[Edge, None] = {}
        self._splits: dict[Node, tuple[Affine, list[Value]]] = {}
        self.siblings: dict[Value, Value] = {}

    def is_closed(self) -> bool:
        """Tell whether nothing still reads a value that was changed."""
        changed = [
            *self._results,
            *[v for node in self._splits for v in node.outputs if v not in self.siblings],
        ]
        if any(value in self.siblings for node in self._build.staged for value in node.inputs):
            return False
        return all(edge in self._edges for value in changed for edge in value.uses)

    def into(self, reader: Node, index: int, affine: Affine) -> Value | None:
        value = reader.inputs[index]
        if not (affine.scales or affine.shifts):
            return value
        self._visits += 1
        if self._visits > _MAX_VISITS or not affine.fits_shape(value):
            return None
        if value.const is not None:
            return absorbing.into_constant(value, affine, self._build)
        if value not in self._results:
            node = value.producer
            if node is None or node.frozen or node.graph is not self._graph:
                return None
            if is_wide(node) or is_quantized(node) or is_fused_factor(node, self._build):
                return None
            if len(value.uses) > (_MAX_READERS if self._forks else 1):
                return None
            if (result := self._attempt(lambda: self._through(node, value, affine))) is None:
                return None
            self._results[value] = affine, result
        applied, result = self._results[value]
        self._edges[reader, index] = None
        return result if _are_equal(applied, affine) else None

    def _attempt(self, step: Callable[[], Value | None]) -> Value | None:
        """Run a step, and forget what it recorded if it fails."""
        saved = dict(self._results), dict(self._edges), dict(self._splits), dict(self.siblings)
        result = step()
        if result is None:
            self._results, self._edges, self._splits, self.siblings = saved
        return result

    def _copy(self, node: Node, changed: dict[int, Value | None]) -> Value | None:
        if None in changed.values():
            return None
        inputs = [changed.get(i) or self.siblings.get(value, value) for i, value in enumerate(node.inputs)]
        return self._build.like(node, *inputs)

    def _through(self, node: Node, value: Value, affine: Affine) -> Value | None:
        op, build = node.op, self._build
        if op in absorbing.LAYERS:
            return absorbing.into_layer_output(node, affine, build)
        if op in absorbing.NORMS:
            return absorbing.into_norm_output(node, affine, build)
        if op == "Split":
            return self._through_split(node, value, affine)
        if op == "Gather" and node.inputs[0].const is None and len(node.inputs[0].uses) > 1:
            return self._through_unbind(node, affine)
        if op == "Concat":
            return self._through_concat(node, affine)
        if (step := read_affine(node, build)) is not None:
            return self._through_step(node, *step, affine)
        if op == "MatMul" and node.inputs[1].const is not None:
            return self._through_product(node, affine, [1])
        # Enlarging float16 any earlier than the source does could overflow it.
        if is_half(value.dtype) and op not in MOVES and largest(affine.scale) > 1:
            return None
        if op in COMMUTING:
            moved = carried(node, affine, forward=False)
            return None if moved is None else self._copy(node, {0: self.into(node, 0, moved)})
        if op in ("Add", "Sub"):
            return None if affine.shifts or _has_large_term(node) else self._fork(node, [affine, affine])
        if op in ("Mul", "MatMul", "Div"):
            # The operand with the fewest readers is the likeliest to belong to this node alone.
            order = sorted((0, 1), key=lambda index: len(node.inputs[index].uses))
            return self._through_product(node, affine, [0] if op == "Div" else order)
        return self._through_clip(node, affine) if op in ("Clip", "HardSigmoid") else None

    def _through_step(self, node: Node, index: int, own: Affine, affine: Affine) -> Value | None:
        """A constant Mul keeps the scale and passes on the shift, and an Add the other way round."""
        x, build = node.inputs[index], self._build
        if node.op == "Neg" and not affine.shifts and (inner := self.into(node, index, affine)) is not None:
            return build.like(node, inner)
        both = joined(own, affine, x.dtype)
        if both is None:
            return None
        if (merged := as_one_node(x, both, build)) is not None:
            return merged
        passed: Affine | None
        if own.shifts:
            passed, kept = both.only_scale(), Affine(ONE, both.shift)
        else:
            passed, kept = shift_before_scale(both, x.dtype), both.only_scale()
        inner = None if passed is None else self.into(node, index, passed)
        return None if inner is None else as_one_node(inner, kept, build)

    def _fork(self, node: Node, parts: Sequence[Affine]) -> Value | None:
        if self._forks >= _MAX_NESTED_FORKS:
            return None
        self._forks += 1
        changed: dict[int, Value | None] = {}
        for index, part in enumerate(parts):
            changed[index] = self.into(node, index, part)
            if changed[index] is None:
                break
        self._forks -= 1
        return self._copy(node, changed)

    def _through_product(self, node: Node, affine: Affine, candidates: Sequence[int]) -> Value | None:
        if affine.shifts or has_extreme_factor(node):
            return None
        for index in candidates:
            if node.op == "MatMul" and not affine.is_scalar:
                is_matrix = all((value.rank or 0) >= 2 for value in node.inputs)
                if not is_matrix or affine.varying_axes != {index - 2}:
                    continue
            if (operand := self.into(node, index, affine)) is not None:
                return self._copy(node, {index: operand})
        return None

    def _through_clip(self, node: Node, affine: Affine) -> Value | None:
        if node.op == "HardSigmoid":
            low, high, own = 0.0, 1.0, affine_of(node.attr("alpha"), node.attr("beta"))
        elif (clamp := as_clamp(node)) is not None:
            low, high, own = clamp.low, clamp.high, IDENTITY
        else:
            return None
        both = joined(own, affine, node.output.dtype) if affine.is_scalar else None
        inner = None if both is None else self.into(node, 0, both)
        return None if inner is None else absorbing.clipped(inner, low, high, affine, self._build)

    def _through_concat(self, node: Node, affine: Affine) -> Value | None:
        if is_same_for_all_pieces(affine, node):
            return self._fork(node, [affine] * len(node.inputs))
        axis, sizes = pieces_of(node, node.inputs)
        vectors = affine.along(axis)
        if vectors is None or sizes is None:
            return None
        return self._fork(node, [piece.on_axis(axis) for piece in cut(vectors, sizes)])

    def _through_split(self, node: Node, value: Value, affine: Affine) -> Value | None:
        """Change all pieces of a value that others read too; else only this piece's channels."""
        position = node.outputs.index(value)
        is_shared = len(node.inputs[0].uses) > 1
        if node in self._splits:
            applied, pieces = self._splits[node]
            return pieces[position] if is_shared and _are_equal(applied, affine) else None
        axis, sizes = pieces_of(node, node.outputs)
        vectors = affine.along(axis)
        if is_shared:
            whole = affine if is_same_for_all_pieces(affine, node) else None
        elif vectors is not None and sizes is not None:
            whole = side_by_side([vectors if v is value else IDENTITY for v in node.outputs], sizes).on_axis(
                axis
            )
        else:
            whole = None
        inner = None if whole is None else self.into(node, 0, whole)
        if inner is None:
            return None
        pieces = self._build.like_all(node, inner, *node.inputs[1:])
        self._splits[node] = affine, pieces
        if not is_shared:
            self.siblings.update(
                (old, new) for old, new in zip(node.outputs, pieces, strict=True) if old is not value
            )
        return pieces[position]

    def _through_unbind(self, node: Node, affine: Affine) -> Value | None:
        """Change one index of a value that Gathers take apart, as they do packed queries, keys and values."""
        x = node.inputs[0]
        if not x.shape or not affine.is_scalar or len(x.uses) > _MAX_READERS:
            return None
        axis = node.attr("axis") % len(x.shape) - len(x.shape)
        size, readers = x.shape[axis], x.users
        if size != len(readers) or not all(_picks_one(reader, node) for reader in readers):
            return None
        places = [reader.inputs[1].scalar % len(readers) for reader in readers]
        if len(set(places)) < len(places):
            return None
        parts = [affine if place == places[readers.index(node)] else IDENTITY for place in range(len(places))]
        self._forks += 1
        inner = self.into(node, 0, side_by_side(parts, [1] * len(parts)).on_axis(axis))
        self._forks -= 1
        if inner is None:
            return None
        for reader in readers:
            self._edges[reader, 0] = None
            if reader is not node:
                self.siblings[reader.output] = self._build.like(reader, inner, reader.inputs[1])
        return self._build.like(node, inner, node.inputs[1])


def _has_large_term(node: Node) -> bool:
    """Tell whether a sum has a constant that rounds or cancels the other term."""
    limit = limits_of(node.output.dtype).centring
    return not all(value.const is None or value.const.max_abs <= limit for value in node.inputs)


def _picks_one(reader: Node, like: Node) -> bool:
    is_alike = (
        reader.op == "Gather" and reader.attr("axis") == like.attr("axis") and reader.graph is like.graph
    )
    return is_alike and not reader.frozen and reader.inputs[1].scalar is not None


def _are_equal(first: Affine, second: Affine) -> bool:
    return first is second or all(map(np.array_equal, first, second))
