"""A layer is one float32 weight with all its readers, so that a tied weight gets one form."""

from __future__ import annotations

from collections.abc import Collection

from onnxfold.ir import Node, Tensor, Value, dtypes
from onnxfold.ops.traits import SHAPE_READERS
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.precision.float16.fragile import FLOAT16_MAX
from onnxfold.passes.precision.quantize.discrete import precise_values
from onnxfold.rewrite import Context
from onnxfold.tuples import NamedTuple

FEWEST_ELEMENTS = 256  # Below that, the new nodes take more bytes than they save.
DISCRETE = "it feeds a length, an index or another discrete step"


class Read(NamedTuple):
    node: Node
    position: int
    transposed: bool = False  # The node reads the matrix through a Transpose.

    @property
    def is_lookup(self) -> bool:
        """Whether the node takes whole rows of a table."""
        node = self.node
        if node.op != "Gather" or self.position or self.transposed or node.inputs[1].rank is None:
            return False
        return node.inputs[0].rank == 2 and node.attr("axis") in (0, -2)

    @property
    def inner_axis(self) -> int | None:
        """The axis of the stored matrix that a product sums over, or along which a looked-up row runs."""
        node = self.node
        if self.is_lookup:
            return 1
        if node.op not in ("Gemm", "MatMul") or self.position != 1 or node.inputs[1].rank != 2:
            return None
        return int(bool(node.attr("transB")) != self.transposed)

    @property
    def is_product(self) -> bool:
        """Whether the node multiplies its first input with the weight, and sums over channels."""
        is_filter = self.node.op == "Conv" and self.position == 1
        return is_filter or (self.inner_axis is not None and not self.is_lookup)


class Layer(NamedTuple):
    """`value` is the float32 weight, which may be a Cast of a narrower `tensor`."""

    value: Value
    tensor: Tensor
    kept: str = ""  # Why it must stay as it is.

    def reads(self) -> list[Read]:
        """Return the readers as they are now, in the order of the main graph."""
        found = []
        for node, position in self.value.uses:
            if node.op == "Transpose" and self.value.rank == 2 and node.attr("perm", (1, 0)) == (1, 0):
                found += [Read(reader, at, True) for reader, at in node.output.uses]
            else:
                found.append(Read(node, position))
        return sorted(found, key=lambda read: _outermost(read.node).order)

    def products(self) -> list[Read]:
        return [read for read in self.reads() if read.is_product]

    @property
    def input_axis(self) -> int:
        """The axis of the weight that holds the input channels of its first product."""
        return int(self.products()[0].inner_axis != 0)


def stored_tensor(value: Value) -> Tensor | None:
    """Return a constant's contents, which may be stored in 16 bits behind a Cast."""
    cast = value.producer
    tensor = cast.inputs[0].const if cast is not None and cast.op == "Cast" else None
    return tensor if tensor and tensor.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else value.const


def is_of_constants(value: Value) -> bool:
    while node := value.made_by("Cast", "Transpose"):
        value = node.inputs[0]
    return value.const is not None


def _outermost(node: Node) -> Node:
    while node.graph.owner is not None:
        node = node.graph.owner
    return node


def find_layers(
    context: Context, held: Collection[str] = (), fewest: int = FEWEST_ELEMENTS
) -> dict[str, Layer]:
    """Return the layers by the names of their weights. Biases come last, as a form may absorb one."""
    main = context.model.graph
    precise = precise_values(context.model, held)
    found = []
    for stored in main.initializers:
        tensor = stored.const
        if tensor is None or tensor.size < fewest:
            continue
        value = stored
        if tensor.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) and len(stored.uses) == 1:
            ((cast, _),) = stored.uses
            value = cast.output if cast.op == "Cast" else stored
        if value.dtype == dtypes.FLOAT and value.uses:
            layer = Layer(value, tensor)
            found.append(layer._replace(kept=_why_kept(context, layer, precise)))
    found.sort(key=lambda layer: (len(layer.tensor.shape) < 2, _outermost(layer.reads()[0].node).order))
    return {layer.value.name: layer for layer in found}


def _why_kept(context: Context, layer: Layer, precise: set[Value]) -> str:
    readers = [read.node for read in layer.reads()]
    if layer.value in precise:
        return DISCRETE
    if not context.kept.isdisjoint([*readers, *layer.value.users]):
        return "--keep-nodes or --keep-ops names its reader"
    if any(map(is_quantized, readers)):
        return "its reader is quantized already"
    if len(set(readers)) < len(readers) or not all(map(_is_plain, readers)):
        return "it is an output, or is read in a way that has no other form"
    if not layer.tensor.all_finite or layer.tensor.max_abs > FLOAT16_MAX:
        return "it holds infinite or huge numbers"
    return ""


def _is_plain(node: Node) -> bool:
    """An operator outside the standard may need its weights to be initializers."""
    if node.operator.schema is None or node.subgraphs or node.op in ("", *SHAPE_READERS):
        return False
    graph = node.graph
    while graph.owner is not None and not graph.is_foreign:
        graph = graph.owner.graph
    return graph.owner is None
