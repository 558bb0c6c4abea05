"""How operators work on a transposed tensor."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.ir import Node, Shape, Value
from onnxfold.ops.accessors import from_front
from onnxfold.ops.traits import BROADCASTING, REDUCTIONS, UNARY
from onnxfold.passes.common.sums import is_short_sum
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.neighbours import (
    MOVABLE,
    axis_of,
    holds_sizes,
    is_single,
    typical_count,
    would_broadcast_slowly,
)
from onnxfold.passes.layout.reductions import ARG_REDUCTIONS, reduced_axes, spelt_alike, with_axes
from onnxfold.passes.layout.regions import Bypass, Change
from onnxfold.passes.layout.routes import Hop, inverse, permuted, transpose_hop
from onnxfold.rewrite import Builder

_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
_NORMS = ("LayerNormalization", "RMSNormalization")
_ELEMENTWISE = BROADCASTING | {"PRelu"}
_REDUCING = REDUCTIONS | set(ARG_REDUCTIONS)
_ONE_AXIS = frozenset({"Concat", "Gather", "LpNormalization", "Split", *_SOFTMAXES, *ARG_REDUCTIONS})
PERMUTABLE = UNARY | _ELEMENTWISE | _REDUCING | _ONE_AXIS | {"CumSum", "Pad", "Slice", "Tile", *_NORMS}


class Permutation(Change):
    """Every tensor is transposed by `perm`."""

    def __init__(self, perm: Sequence[int], build: Builder) -> None:
        super().__init__(tuple(perm), build)
        self._perm = list(perm)
        self._place = inverse(perm)  # Where each axis goes.
        self._rank = len(perm)

    def hops_in(self, shape: Shape) -> list[Hop]:
        padded = (1,) * (self._rank - len(shape)) + shape
        transpose = transpose_hop(padded, self._perm)
        return [transpose] if padded == shape else [Hop(shape, padded), transpose]

    def hop_out(self, shape: Shape) -> Hop:
        return transpose_hop(permuted(shape, self._perm), self._place)

    def traffic(self, value: Value) -> float:
        return typical_count(value.shape or ())

    def carried(self, node: Node) -> Sequence[int] | None:
        if node.op not in PERMUTABLE:
            return None
        for value in node.outputs:
            if value.rank != self._rank or value.dtype not in MOVABLE or holds_sizes(value):
                return None
        if node.op in _ELEMENTWISE:
            if would_broadcast_slowly(node, permuted(node.output.shape or (), self._perm), self.build):
                return None
            carried = [index for index, value in enumerate(node.inputs) if not is_single(value)]
        else:
            carried = list(range(len(node.inputs) if node.op == "Concat" else 1))
            if node.inputs[0].rank != self._rank or not self._knows_axes(node):
                return None
        for index in carried:
            value = node.inputs[index]
            if value.shape is None or value.dtype not in MOVABLE or (value.const and not can_rewrite(value)):
                return None
        # The rank must come from a variable that is converted, and PRelu's from its first input.
        variables = [index for index in carried if node.inputs[index].const is None]
        return carried if variables and (node.op != "PRelu" or variables[0] == 0) else None

    def _knows_axes(self, node: Node) -> bool:
        op = node.op
        if op in _NORMS or (op in _SOFTMAXES and node.version < 13):
            axis = axis_of(node)  # These work on all axes from this one on.
            if axis is None or self._perm[axis:] != list(range(axis, self._rank)):
                return False
            return all(v.rank is not None and v.rank <= self._rank - axis for v in node.inputs[1:] if v.name)
        if op in _REDUCING:
            return reduced_axes(node) is not None and self._sums_as_well(node)
        if op in _ONE_AXIS:
            return axis_of(node) is not None
        return op in UNARY or self._listed(node) is not None

    def _sums_as_well(self, node: Node) -> bool:
        """A long sum stays on the last axes, for the quirk serial-sums."""
        axes = reduced_axes(node) or []
        if node.op not in ("ReduceMean", "ReduceSum") or is_short_sum(node.inputs[0], axes, self.build):
            return True
        last = set(range(self._rank - len(axes), self._rank))
        return set(axes) != last or {self._place[axis] for axis in axes} == last

    def _listed(self, node: Node) -> list[int] | None:
        """Return the axes, pads or repeats of a CumSum, Pad, Slice or Tile as the new layout needs them."""
        rank = self._rank
        if node.op == "Tile" or (node.op == "Pad" and node.input(3) is None):
            numbers = node.ints("pads", 1)
            if numbers is None or len(numbers) != rank * (1 if node.op == "Tile" else 2):
                return None
            return [numbers[start + axis] for start in range(0, len(numbers), rank) for axis in self._perm]
        axes = node.ints("axes", 1 if node.op == "CumSum" else 3)
        if axes == [] and node.op == "Slice":
            count = (len(node.attr("starts")),) if node.version < 10 else node.inputs[1].static_shape
            axes = list(range(count[0])) if count else None
        axes = from_front(axes, rank)
        return None if axes is None else [self._place[axis] for axis in axes]

    def rebuild(self, node: Node, inputs: list[Value], build: Builder) -> list[Value]:
        op = node.op
        for index in self.carried(node) or ():
            if node.inputs[index].const is not None:
                inputs[index] = self._transposed_constant(inputs[index], op in _ELEMENTWISE, build)
        if op in REDUCTIONS:
            return [self._reduce(node, inputs[0], build)]
        if op in UNARY or op in _ELEMENTWISE or op in _NORMS or (op in _SOFTMAXES and node.version < 13):
            return build.like_all(node, *inputs)
        if op in _ONE_AXIS:
            return build.like_all(node, *inputs, axis=self._place[axis_of(node) or 0])
        listed = self._listed(node) or []
        if len(inputs) == 1:
            return [build.like(node, *inputs, **{"axes" if op == "Slice" else "pads": listed})]
        # A Slice's axes have the type of its starts.
        numbers = build.const(listed[0] if op == "CumSum" else listed, inputs[1].dtype)
        index = 3 if op == "Slice" or node.input(3) is not None else 1
        return build.like_all(node, *inputs[:index], numbers, *inputs[index + 1 :])

    def _transposed_constant(self, value: Value, broadcasts: bool, build: Builder) -> Value:
        sizes, perm = value.static_shape or (), self._perm
        padded = (1,) * (self._rank - len(sizes)) + sizes
        shape = [padded[axis] for axis in perm]
        # Runtimes fuse a bias or a norm's weights only where they are vectors.
        while broadcasts and len(shape) > 1 and shape[0] == 1:
            del shape[0]
        return build.derive(
            lambda array: array.reshape(padded).transpose(perm).reshape(shape), value, shape=shape
        )

    def _reduce(self, node: Node, x: Value, build: Builder) -> Value:
        axes = sorted(self._place[axis] for axis in reduced_axes(node) or ())
        return with_axes(node, x, spelt_alike(node, axes, build), build)

    def absorbing(self, reader: Node) -> Bypass | None:
        """A node that drops axes can read any layout that has the remaining ones in their order."""
        if reader.op == "Gather" and reader.inputs[1].rank == 0:
            axis = axis_of(reader)
            if axis is None or not self._keeps_order([axis]):
                return None
            indices, moved = reader.inputs[1], self._place[axis]
            return Bypass([lambda x, build: build.like(reader, x, indices, axis=moved)], reader.output, 1)
        if reader.op in _REDUCING and not reader.attr("keepdims") and self._keeps_order(reduced_axes(reader)):
            bypass = Bypass([lambda x, build: self._reduce(reader, x, build)], reader.output, 1)
            return bypass if self._sums_as_well(reader) else None
        return None

    def _keeps_order(self, dropped: Sequence[int] | None) -> bool:
        rest = [axis for axis in self._perm if axis not in (dropped or ())]
        return dropped is not None and rest == sorted(rest)
