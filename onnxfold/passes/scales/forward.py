"""Move a scale and a shift towards the outputs, until every reader on the way has absorbed them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import SHAPE_READERS
from onnxfold.passes.common.affine import Affine, affine_of, scaled_weight
from onnxfold.passes.common.fusions import is_fused_factor
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.scales import absorbing
from onnxfold.passes.scales.backward import absorb_backward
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
    ZERO,
    as_one_node,
    can_centre_later,
    has_extreme_factor,
    is_half,
    is_tame,
    joined,
    read_affine,
    shift_before_scale,
)
from onnxfold.rewrite import Builder

_MAX_VISITS = 40
_MAX_READERS = 8
_PASSED = COMMUTING | {
    *absorbing.LAYERS, *AFFINE_OPERATORS, "Concat", "HardSigmoid", "MatMul", "Shape", "Size", "Split",
}  # fmt: skip

# A value, and what must still be applied to it.
Owed = tuple[Value, Affine]


def may_absorb_forward(value: Value) -> bool:
    """Refuse, without reading a constant, where the flow would end at its first steps."""
    for _ in range(_MAX_VISITS):
        if len(value.uses) > _MAX_READERS or not all(reader.op in _PASSED for reader, _ in value.uses):
            return False
        if (move := value.sole_user(*COMMUTING)) is None:
            break
        value = move.output
    return True


def absorb_forward(owed: Mapping[Value, Owed], build: Builder) -> dict[Value, Value] | None:
    """Stage what follows each old value so that it reads the new one instead, with no node added."""
    return _Flow(build).run(owed)


class _Flow:
    """Visits readers in graph order, so that paths which meet again find each other's results."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._owed: dict[Value, Owed] = {}
        self._settled: dict[Value, Value] = {}
        self._waiting: dict[Node, None] = {}

    def run(self, owed: Mapping[Value, Owed]) -> dict[Value, Value] | None:
        if not all(map(self._record, owed, owed.values())):
            return None
        for _ in range(_MAX_VISITS):
            if not self._waiting:
                return self._settled if self._frees_old_nodes() else None
            node = min(self._waiting, key=lambda waiting: waiting.order)
            del self._waiting[node]
            results = self._visit(node)
            if results is None or not all(map(self._record, node.outputs, results)):
                return None
        return None

    def _frees_old_nodes(self) -> bool:
        return not any(
            v in self._owed or v in self._settled for node in self._build.staged for v in node.inputs
        )

    def _record(self, old: Value, result: Owed) -> bool:
        new, affine = result
        if old in self._owed:
            return False
        if not (affine.scales or affine.shifts):
            self._settled[old] = new
            return True
        if len(old.uses) > _MAX_READERS or not is_tame(affine, old.dtype):
            return False
        self._owed[old] = result
        self._waiting.update(dict.fromkeys(old.users))
        return all(node.op and node.graph is old.graph and not node.frozen for node in old.users)

    def _visit(self, node: Node) -> list[Owed] | None:
        if is_wide(node) or is_quantized(node) or is_fused_factor(node, self._build):
            return None
        operands = [self._owed.get(v) or (self._settled.get(v, v), IDENTITY) for v in node.inputs]
        if node.op == "Split":
            return self._split(node, *operands[0])
        result = self._single_result(node, operands) if len(node.outputs) == 1 else None
        return None if result is None else [result]

    def _single_result(self, node: Node, operands: list[Owed]) -> Owed | None:
        op, build, (x, affine) = node.op, self._build, operands[0]
        is_first_only = not any(value in self._owed or value in self._settled for value in node.inputs[1:])
        if op in SHAPE_READERS:
            return build.like(node, x), IDENTITY
        if op == "Add" and (biased := self._biased(node, operands)) is not None:
            return biased, IDENTITY
        if op == "Concat":
            return self._concat(node, operands)
        if (step := read_affine(node, build)) is not None:
            return self._step(node, *operands[step[0]], step[1])
        if is_first_only and op in (*absorbing.LAYERS, "HardSigmoid"):
            absorb = absorbing.into_hard_sigmoid_input if op == "HardSigmoid" else absorbing.into_layer_input
            result = absorb(node, x, affine, build)
            return None if result is None else (result, IDENTITY)
        if op == "MatMul" and node.inputs[1].const is not None:
            return self._weighted(node, x, affine)
        # A float16 model may shrink a value just so that the arithmetic after it does not overflow.
        if is_half(node.output.dtype) and op not in MOVES:
            return None
        if op in COMMUTING:
            moved = carried(node, affine, forward=True) if is_first_only else None
            return None if moved is None else (build.like(node, x, *node.inputs[1:]), moved)
        return self._arithmetic(node, operands) if op in ("Add", "Sub", "Mul", "MatMul") else None

    def _biased(self, add: Node, operands: list[Owed]) -> Value | None:
        """A MatMul's bias takes a shift of any size beside its own, since it is no epsilon."""
        index = add.inputs[0].const is not None
        (x, affine), bias = operands[index], add.inputs[not index]
        if add.inputs[index].made_by("MatMul") is None or bias.const is None or bias.const.size == 1:
            return None
        if affine.scales or not affine.fits_shape(bias):
            return None
        shifted = absorbing.into_constant(bias, affine, self._build)
        return None if shifted is None else self._build.like(add, x, shifted)

    def _step(self, node: Node, x: Value, affine: Affine, own: Affine) -> Owed | None:
        """A constant Mul keeps the scale and passes on the shift, and an Add the other way round."""
        both = joined(affine, own, x.dtype)
        if both is None:
            return None
        if (merged := as_one_node(x, both, self._build)) is not None:
            return merged, IDENTITY
        if own.shifts:
            kept, passed = shift_before_scale(both, x.dtype), both.only_scale()
        else:
            kept, passed = both.only_scale(), Affine(ONE, both.shift)
        result = None if kept is None or is_half(x.dtype) else as_one_node(x, kept, self._build)
        return None if result is None else (result, passed)

    def _weighted(self, node: Node, x: Value, affine: Affine) -> Owed | None:
        """A MatMul's weights take the scale. What the shift becomes is left for a bias."""
        weight, vectors = node.inputs[1], affine.along(-1)
        if vectors is None or weight.const is None or weight.rank != 2:
            return None
        shift = ZERO
        if affine.shifts:
            if node.output.sole_user("Add") is None:
                return None
            if not can_centre_later(affine.shift, weight.const.max_abs, x.dtype):
                return None
            matrix = weight.const.numpy()
            with np.errstate(all="ignore"):
                shift = np.einsum("k,kn->n", np.broadcast_to(vectors.shift, len(matrix)), matrix, dtype=float)
        factor = vectors.on_axis(-2).scale
        if weight.dtype == dtypes.FLOAT:
            factor = factor.astype(np.float32)  # Several times faster over a large model.
        scaled = scaled_weight(weight, factor, self._build) if affine.scales else weight
        return None if scaled is None else (self._build.like(node, x, scaled), affine_of(ONE, shift))

    def _arithmetic(self, node: Node, operands: list[Owed]) -> Owed | None:
        (a, left), (b, right) = operands
        if left.shifts or right.shifts:
            cancels = node.op == "Add" and np.array_equal(left.shift, -right.shift)
            return (
                (self._build.like(node, a, b), IDENTITY)
                if cancels and not (left.scales or right.scales)
                else None
            )
        if node.op in ("Add", "Sub"):
            return (self._build.like(node, a, b), left) if np.array_equal(left.scale, right.scale) else None
        if not (left.is_scalar or right.is_scalar) or has_extreme_factor(node):
            return None
        both = affine_of(left.scale * right.scale, ZERO)
        if node.op == "MatMul" and not both.is_scalar:
            return None
        crossed = self._into_other_operand(node, a, b, both) if node.op == "MatMul" else None
        return (self._build.like(node, a, b), both) if crossed is None else (crossed, IDENTITY)

    def _into_other_operand(self, node: Node, a: Value, b: Value, affine: Affine) -> Value | None:
        """The scale of cached keys, for one, goes back into the weights of the queries."""
        index = int(node.inputs[0] in self._owed)
        if node.inputs[index] in self._owed or node.inputs[index] in self._settled:
            return None
        found = absorb_backward(node, index, affine, self._build)
        if found is None:
            return None
        self._settled.update(found[1])
        return self._build.like(node, *((a, found[0]) if index else (found[0], b)))

    def _concat(self, node: Node, operands: list[Owed]) -> Owed | None:
        parts = [affine for _, affine in operands]
        whole = parts[0]
        if not all(part.is_scalar and part == whole for part in parts):
            axis, sizes = pieces_of(node, node.inputs)
            vectors = [vector for part in parts if (vector := part.along(axis)) is not None]
            if sizes is None or len(vectors) < len(parts):
                return None
            whole = side_by_side(vectors, sizes).on_axis(axis)
        return self._build.like(node, *[value for value, _ in operands]), whole

    def _split(self, node: Node, x: Value, affine: Affine) -> list[Owed] | None:
        parts = [affine] * len(node.outputs)
        if not is_same_for_all_pieces(affine, node):
            axis, sizes = pieces_of(node, node.outputs)
            if sizes is None or (vectors := affine.along(axis)) is None:
                return None
            parts = [piece.on_axis(axis) for piece in cut(vectors, sizes)]
        return list(zip(self._build.like_all(node, x, *node.inputs[1:]), parts, strict=True))
