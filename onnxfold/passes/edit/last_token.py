"""Take the last position before the work that treats each position alone."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator

from onnxfold.ir import Dim, Node, Shape, Value, dtypes
from onnxfold.ir.dim import product
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops import traits
from onnxfold.ops.accessors import broadcasts
from onnxfold.ops.traits import MICROSOFT, named
from onnxfold.passes.edit.definitions import FOLD_EDITS
from onnxfold.passes.edit.dims.lanes import known_lanes
from onnxfold.rewrite import Builder, Outcome
from onnxfold.rewrite.builder import END
from onnxfold.tuples import NamedTuple

# Their operands outside a lane hold no sizes, and at most a number for each column.
_WITH_VECTORS = (
    traits.LAYER_NORMS
    | named("::LayerNormalization ::SimplifiedLayerNormalization")
    | named("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
)
_ROW_WISE = (
    traits.ELEMENTWISE | traits.SOFTMAXES | traits.REDUCTIONS | traits.ARG_REDUCTIONS | _WITH_VECTORS
    | traits.QUANTIZE | traits.DEQUANTIZE
    | named("Concat Einsum Gather Gemm Identity LpNormalization MatMul MatMulInteger PRelu Slice Split TopK")
    | named("Transpose") | named("BiasGelu FastGelu Gelu MatMulNBits QuickGelu", MICROSOFT)
)  # fmt: skip


class _Rows(NamedTuple):
    """Where a value has its positions. A `length` says that the axis merges them with sizes before them."""

    axis: int
    length: Dim | None = None


@FOLD_EDITS.rule("Slice", exact=True)
def take_last_position_early(node: Node, build: Builder) -> Outcome:
    """A Slice of the last position moves up through row-wise work, as far as nothing else reads the rest."""
    x, axis = node.inputs[0], _sliced_axis(node)
    if axis is None or x.producer is None:
        return None
    barred: set[Node] = set()
    while True:
        region = _Region(node, _Rows(axis), barred, build)
        if not (mergers := region.open_mergers()):
            break
        barred |= mergers
    # Other rules place a Slice among nodes that only move data.
    return region.stage()[x] if any(other.op not in traits.MOVING for other in region.steps) else None


def _sliced_axis(node: Node) -> int | None:
    shape = node.inputs[0].shape
    starts, ends, axes, steps = (
        node.ints(n, i) for i, n in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if not (shape and starts and ends) or len(starts) != 1 or axes is None or steps not in ([], [1]):
        return None
    axis = (axes or [0])[0] % len(shape)
    size = shape[axis]
    if isinstance(size, int):
        return axis if size > 1 and starts[0] in (-1, size - 1) and ends[0] >= size else None
    return axis if (starts[0], ends[0]) == (-1, END) else None


class _Region:
    """The nodes before a Slice of whose results only the last position is read."""

    def __init__(self, root: Node, rows: _Rows, barred: Collection[Node], build: Builder) -> None:
        self._build, self._graph = build, root.graph
        self.steps: dict[Node, dict[int, _Rows]] = {}  # Last node first, each with the operands to cut.
        self._wanted: dict[Value, list[_Rows]] = defaultdict(list)  # Once for each reader.
        self._mergers: dict[Value, set[Node]] = defaultdict(set)  # The later Reshapes that unmerge it.
        self._wanted[root.inputs[0]].append(rows)
        for node in self._producers(root):
            operands = None if node in barred or node.frozen else self._operands(node)
            if operands is None:
                continue
            self.steps[node] = operands
            later = set().union(*(self._mergers[value] for value in node.outputs)) or {node}
            for index, rows in operands.items():
                self._wanted[node.inputs[index]].append(rows)
                if rows.length is not None:
                    self._mergers[node.inputs[index]] |= later

    def _producers(self, root: Node) -> Iterator[Node]:
        """Yield each candidate after all its readers."""
        waiting: list[tuple[int, Node]] = []
        node, seen = root, {root}
        while True:
            for producer in (value.producer for value in node.inputs if value in self._wanted):
                if producer is not None and producer.graph is self._graph and producer not in seen:
                    seen.add(producer)
                    heapq.heappush(waiting, (-producer.order, producer))
            if not waiting:
                return
            yield (node := heapq.heappop(waiting)[1])

    def open_mergers(self) -> set[Node]:
        """Return the Reshapes before which the region would start with a merged axis that cannot be cut."""
        starts = (value for value in self._mergers if value.producer not in self.steps)
        return set().union(*(self._mergers[value] for value in starts if self._unmerger(value) is None))

    def _unmerger(self, value: Value) -> Node | None:
        """Find a Reshape of the region that would give this value's positions an axis of their own too."""
        (rows, *others), shape = set(self._wanted[value]), value.shape or ()
        if others or len(_fixed_sizes(shape, rows)) < len(shape) - 1:
            return None
        fitting = (n for n in self._mergers[value] if (n.inputs[0].shape, self.steps[n][0]) == (shape, rows))
        return min(fitting, key=lambda node: node.order, default=None)

    def _cut(self, value: Value, rows: _Rows) -> Value:
        build = self._build
        if rows.length is None or (reshape := self._unmerger(value)) is None:
            return build.slice(value, [-1], [END], [rows.axis])
        apart = build.like(reshape, value, *reshape.inputs[1:])
        last = build.slice(apart, [-1], [END], [self._wanted[reshape.output][0].axis])
        sizes = _fixed_sizes(value.shape or (), rows)
        return build.reshape(last, [sizes.get(axis, -1) for axis in range(len(sizes) + 1)])

    def _operands(self, node: Node) -> dict[int, _Rows] | None:
        wanted: dict[int, _Rows] = {}
        for index, value in enumerate(node.outputs):
            wishes = self._wanted.get(value, [])
            if len(wishes) != len(value.uses) or len(set(wishes)) > 1 or (wishes and value.shape is None):
                return None
            wanted |= {index: wishes[0]} if wishes else {}
        if node.op in traits.RESHAPES:
            before = _before_reshape(node, wanted[0])
            return {0: before} if before and self._can_reshape(node, before, wanted[0]) else None
        return _along_lane(node, wanted) if _is_row_wise(node) else None

    def _can_reshape(self, node: Node, before: _Rows, after: _Rows) -> bool:
        if _has_no_sizes(node) or _constant_target(node, before, after):
            return True
        entries = node.inputs[1].symbolic if node.op == "Reshape" and after.length is None else None
        if entries is None or 0 in entries or not self._build.has("Where"):
            return False
        # An entry that is 0 at run time copies a size of the input, which must be the one that is cut.
        return before == after or entries[after.axis] in (-1, (node.output.shape or ())[after.axis])

    def stage(self) -> dict[Value, Value]:
        """Return what holds the last position of each value in the region."""
        build = self._build
        last: dict[Value, Value] = {}
        cuts: dict[tuple[Value, _Rows], Value] = {}
        for node, cut in reversed(self.steps.items()):
            operands = list(node.inputs)
            for index, rows in cut.items():
                value = operands[index]
                if value not in last and (value, rows) not in cuts:
                    cuts[value, rows] = self._cut(value, rows)
                operands[index] = last.get(value) or cuts[value, rows]
            if node.op in traits.RESHAPES and not _has_no_sizes(node):
                last[node.output] = self._reshape(node, operands[0], cut[0])
            else:
                last.update(zip(node.outputs, build.like_all(node, *operands), strict=True))
        return last

    def _reshape(self, node: Node, x: Value, before: _Rows) -> Value:
        build, after = self._build, self._wanted[node.output][0]
        if target := _constant_target(node, before, after):
            return build.reshape(x, target)
        # The length is held to 1 at most, so an empty sequence and a -1 stay what they are.
        sizes = node.inputs[1]
        limits = build.const([1 if axis == after.axis else END for axis in range(len(sizes.symbolic or ()))])
        if build.can_use("Min", dtypes.INT64):
            return build.like(node, x, build.op("Min", sizes, limits))
        return build.like(node, x, build.op("Where", build.op("Less", sizes, limits), sizes, limits))


def _is_row_wise(node: Node) -> bool:
    if node.op in _WITH_VECTORS:
        return all(v.rank == 1 for v in node.inputs[2 if "Skip" in node.op else 1 :] if v.name)
    if node.op == "MatMulInteger":  # A zero point may be given for each row.
        return all(value.shape in ((), (1,)) for value in node.inputs[2:3] if value.name)
    return node.op in _ROW_WISE and broadcasts(node)


def _along_lane(node: Node, wanted: dict[int, _Rows]) -> dict[int, _Rows] | None:
    (first, rows), *_ = wanted.items()
    lanes = (
        ln for ln in known_lanes(node) if all(_Rows(ln.outputs[i], rows.length) == wanted[i] for i in wanted)
    )
    lane, size = next(lanes, None), (node.outputs[first].shape or ())[rows.axis]
    if lane is None or (node.op == "MatMulInteger" and 0 not in lane.inputs):
        return None
    operands = {}
    for index, axis in lane.inputs.items():
        shape = node.inputs[index].shape
        if shape is None:
            return None
        if axis < 0 or shape[axis] == 1:
            continue
        # A whole axis that turns out to broadcast is left as it is by the Slice.
        if rows.length is not None and shape[axis] != size:
            return None
        operands[index] = _Rows(axis, rows.length)
    return operands or None


def _before_reshape(node: Node, rows: _Rows) -> _Rows | None:
    """The positions must end an axis on either side, with as many elements after them."""
    before, after = node.inputs[0].shape or (), node.output.shape or ()
    length, rest = after[rows.axis] if rows.length is None else rows.length, product(after[rows.axis + 1 :])
    for axis, size in enumerate(before):
        is_multiple = exact_div(size, length) is not None or (
            axis < rows.axis and before[:axis] == after[:axis]
        )
        if is_multiple and product(before[axis + 1 :]) == rest:
            return _Rows(axis, None if size == length else length)
    return None


def _fixed_sizes(shape: Shape, rows: _Rows) -> dict[int, int]:
    return {a: size for a, size in enumerate(shape) if isinstance(size, int) and size > 0 and a != rows.axis}


def _has_no_sizes(node: Node) -> bool:
    return node.op != "Reshape" and (node.op != "Squeeze" or bool(node.ints("axes", 1)))


def _constant_target(node: Node, before: _Rows, after: _Rows) -> list[int] | None:
    """A -1 stands only among fixed sizes, so that empty tensors pass."""
    had, shape = node.inputs[0].shape or (), node.output.shape or ()
    target = _fixed_sizes(shape, after)
    if len(target) == len(shape) - 2 and after.length is None and is_nonzero(shape[after.axis]):
        target[after.axis] = 1
    if len(target) == len(shape) - 1:
        return [target.get(axis, -1) for axis in range(len(shape))]
    copied = [axis for axis in range(len(shape)) if axis not in target]
    if before == after and all(had[axis : axis + 1] == shape[axis : axis + 1] for axis in copied):
        return [target.get(axis, 0) for axis in range(len(shape))]
    return None
