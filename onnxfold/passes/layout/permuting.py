"""How operators work on a transposed tensor."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.ir import Node, Shape, Value
from onnxfold.ops.axes import ALONG_AXES, acted_axes, acts_on_trailing_axes, data_inputs, has_wide_parameters
from onnxfold.ops.traits import BROADCASTING, ELEMENTWISE, REDUCTIONS
from onnxfold.passes.common.matching import is_single
from onnxfold.passes.common.sums import is_short_sum
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.neighbours import MOVABLE, holds_sizes, typical_count, would_broadcast_slowly
from onnxfold.passes.layout.pieces import drops_axis
from onnxfold.passes.layout.regions import Bypass, Change
from onnxfold.passes.layout.routes import Hop, inverse, permuted, transpose_hop
from onnxfold.passes.layout.spelling import spelt_alike
from onnxfold.rewrite import Builder

_BROADCASTING = BROADCASTING | {"PRelu"}
PERMUTABLE = ELEMENTWISE | ALONG_AXES | {"PRelu"}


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
        if node.op in _BROADCASTING:
            if would_broadcast_slowly(node, permuted(node.output.shape or (), self._perm), self.build):
                return None
            carried = [index for index, value in enumerate(node.inputs) if not is_single(value)]
        else:
            carried = list(range(len(data_inputs(node))))
            if node.inputs[0].rank != self._rank or not self._can_move_axes(node):
                return None
        for index in carried:
            value = node.inputs[index]
            if value.shape is None or value.dtype not in MOVABLE or (value.const and not can_rewrite(value)):
                return None
        # The rank must come from a variable that is converted, and PRelu's from its first input.
        variables = [index for index in carried if node.inputs[index].const is None]
        return carried if variables and (node.op != "PRelu" or variables[0] == 0) else None

    def _can_move_axes(self, node: Node) -> bool:
        if (axes := acted_axes(node)) is None:
            return False
        if acts_on_trailing_axes(node):
            return not has_wide_parameters(node) and self._moved_axes(node) == axes
        return self._sums_as_well(node)

    def _moved_axes(self, node: Node) -> list[int]:
        axes = [self._place[axis] for axis in acted_axes(node) or ()]
        return spelt_alike(node, sorted(axes), self.build) if node.op in REDUCTIONS else axes

    def _sums_as_well(self, node: Node) -> bool:
        """A long sum stays on the last axes, for the quirk serial-sums."""
        axes = acted_axes(node) or []
        if node.op not in ("ReduceMean", "ReduceSum") or is_short_sum(node.inputs[0], axes, self.build):
            return True
        last = set(range(self._rank - len(axes), self._rank))
        return set(axes) != last or {self._place[axis] for axis in axes} == last

    def rebuild(self, node: Node, inputs: list[Value], build: Builder) -> list[Value]:
        for index in self.carried(node) or ():
            if node.inputs[index].const is not None:
                inputs[index] = self._transposed_constant(inputs[index], node.op in _BROADCASTING, build)
        return build.along(node, inputs, [] if acts_on_trailing_axes(node) else self._moved_axes(node))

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

    def absorbing(self, reader: Node) -> Bypass | None:
        """A node that drops axes can read any layout that has the remaining ones in their order."""
        dropped = acted_axes(reader) if drops_axis(reader) or reader.attr("keepdims") == 0 else None
        rest = [axis for axis in self._perm if axis not in (dropped or ())]
        if not dropped or rest != sorted(rest) or not self._sums_as_well(reader):
            return None

        def step(x: Value, build: Builder) -> Value:
            return build.along(reader, [x, *reader.inputs[1:]], self._moved_axes(reader))[0]

        return Bypass([step], reader.output, 1)
