"""Find the int64 operands and results that may be int32."""

from __future__ import annotations

from onnxfold.infer.elements import RANGES, fits
from onnxfold.ir import Dim, Graph, Node, Value, dtypes
from onnxfold.ir.dim import product
from onnxfold.ops.traits import ARG_REDUCTIONS, COMPARISONS, MOVING, SCATTERS, SHAPE_READERS, named
from onnxfold.passes.common.integer_bounds import Bounds, bounds_from
from onnxfold.target.conditions import Slot, narrowable_slots

# What is taken as given: no tensor has more elements. It leaves room for the sum of two sizes.
MAX_ELEMENTS = 2**30 - 2**20

# The low 32 bits of their result depend on the low 32 bits of their data alone. A ReduceSum may saturate.
_WRAPPING = MOVING | SHAPE_READERS | named("Add CumSum Mul Neg Sub Where")
# They give the same in either type, as long as all that goes in and comes out fits.
_OF_ANY_WIDTH = (
    _WRAPPING | COMPARISONS | ARG_REDUCTIONS | SCATTERS
    | named("Abs Clip Div Max Min Mod NonZero Range ReduceMax ReduceMin ReduceProd ReduceSum Relu Sign TopK")
)  # fmt: skip
# A run fails unless their second input lies within an axis.
_INDEXED = SCATTERS | named("CumSum Gather GatherElements GatherND")


class Narrowing:
    """`slots[node]` are the inputs and outputs to give int32; `refused[node]` is a value that may not fit."""

    def __init__(self, graph: Graph, assume_fit: bool) -> None:
        self.slots: dict[Node, list[Slot]] = {}
        self.refused: dict[Node, Value] = {}
        self._assume_fit = assume_fit
        self._bounds: dict[Value, Bounds] = {}
        self._only_low_bits: set[Value] = set()
        nodes = graph.all_nodes()
        shapes = {value.shape for value in graph.values() if value.shape and not value.static_shape}
        self.has_dynamic_sizes = bool(shapes)
        self._sizes: set[Dim] = {size for shape in shapes for size in (*shape, product(shape))}
        for value in (value for node in nodes for value in node.outputs if value.dtype in RANGES):
            self._bounds_of(value)  # In order, so that nothing recurses far.
        for node in reversed(nodes):
            self._only_low_bits.update(
                value for value in node.outputs if all(self._reads_low_bits(*use) for use in value.uses)
            )
        for node in nodes:
            self._plan(node)

    def _bounds_of(self, value: Value) -> Bounds:
        if value not in self._bounds:
            found = bounds_from(value, self._bounds_of, MAX_ELEMENTS)
            if value.symbolic and all(dim in self._sizes for dim in value.symbolic):
                found = found.meet(Bounds(0, MAX_ELEMENTS))
            if any(reader.graph is value.graph and _is_index(reader, index) for reader, index in value.uses):
                found = found.meet(Bounds(-MAX_ELEMENTS, MAX_ELEMENTS))
            self._bounds[value] = found
        return self._bounds[value]

    def _fits(self, value: Value) -> bool:
        if self._bounds_of(value).within(dtypes.INT32):
            return True
        if value.symbolic and all(dim in self._sizes or fits(dim, dtypes.INT32) for dim in value.symbolic):
            return True
        numbers = [dim for dim in value.symbolic or () if isinstance(dim, int)]
        return self._assume_fit and value.const is None and all(fits(n, dtypes.INT32) for n in numbers)

    def _reads_low_bits(self, reader: Node, index: int) -> bool:
        if _is_index(reader, index) or reader.op in SHAPE_READERS:
            return True
        if reader.op == "Cast":
            return reader.output.dtype in dtypes.INTEGERS and dtypes.bits(reader.output.dtype) <= 32
        is_data = reader.op in _WRAPPING and any(
            Slot(False, index) in group and Slot(True, 0) in group for group in narrowable_slots(reader)
        )
        return is_data and self._only_low_bits.issuperset(reader.outputs)

    def _plan(self, node: Node) -> None:
        if node.op in ("Cast", "ConstantOfShape") and node.output.dtype == dtypes.INT64:
            wraps = node.op == "ConstantOfShape" or node.inputs[0].dtype not in dtypes.FLOATS
            if self._fits(node.output) or (wraps and node.output in self._only_low_bits):
                self.slots[node] = [Slot(True, 0)]
        for group in narrowable_slots(node) if node.op in _OF_ANY_WIDTH else ():
            wide = next((slot.of(node) for slot in group if not self._may_narrow(node, slot)), None)
            if wide is None:
                self.slots.setdefault(node, []).extend(group)
            else:
                self.refused[node] = wide

    def _may_narrow(self, node: Node, slot: Slot) -> bool:
        value = slot.of(node)
        if self._fits(value):
            return True
        if slot.is_output:
            return node.op in _WRAPPING and value in self._only_low_bits
        if node.op == "Slice" and slot.position and value.const is not None:
            return True  # It is clamped to the axis anyway.
        return self._reads_low_bits(node, slot.position)


def _is_index(reader: Node, index: int) -> bool:
    return reader.op in _INDEXED and index == 1
