"""Which axis of an input or output holds its channels, and which its positions."""

from __future__ import annotations

import re
from collections.abc import Collection

from onnx import ValueInfoProto

from onnxfold.errors import OptionError
from onnxfold.ir import Dim, Graph, Node, Value, dtypes
from onnxfold.ops.accessors import permutation
from onnxfold.ops.traits import DEQUANTIZE, ELEMENTWISE, QUANTIZE, named
from onnxfold.settings.ports import OTHER_LAYOUT
from onnxfold.tuples import NamedTuple

_CONVOLUTIONS = named("Conv ConvInteger ConvTranspose QLinearConv")
_KEEPING_AXES = (
    ELEMENTWISE | QUANTIZE | DEQUANTIZE | named("BatchNormalization Identity Pad Resize Transpose")
)
_POSITIONS = re.compile(r"seq|len|token|time|frame|step", re.IGNORECASE)
_MOST_VISITS = 64


class Tip(NamedTuple):
    """An input or an output. What is proved of it counts before what is declared."""

    value: Value
    info: ValueInfoProto
    is_input: bool

    @property
    def dtype(self) -> int:
        return self.value.dtype or self.info.type.tensor_type.elem_type

    @property
    def dims(self) -> list[Dim | None] | None:
        tensor = self.info.type.tensor_type
        if self.value.shape is not None:
            return list(self.value.shape)
        return [dim.dim_value or None for dim in tensor.shape.dim] if tensor.HasField("shape") else None


class Channels(NamedTuple):
    axis: int
    node: Node  # The convolution that shows it.


def channels_shown(tip: Tip) -> Channels | None:
    """Follow an input forwards, or an output backwards, to the nearest convolution."""
    rank = tip.value.rank or 0
    found = [(tip.value, list(range(rank)))] * (rank > 2)  # Each with the tip's axes in its own order.
    for value, axes in found:
        for node in value.users if tip.is_input else filter(None, [value.producer]):
            if node.op in _CONVOLUTIONS and value in (node.inputs[0], node.output):
                return Channels(axes[1], node)
            if node.op in _KEEPING_AXES and len(found) < _MOST_VISITS:
                order = (permutation(node) if node.op == "Transpose" else None) or range(rank)
                moved = [axes[order[a] if tip.is_input else order.index(a)] for a in range(rank)]
                others = node.outputs if tip.is_input else node.inputs
                found += [(other, moved) for other in others if other.rank == rank]
    return None


def channel_axis(tip: Tip, layout: str, likely: Collection[int], flag: str) -> tuple[int, int | None]:
    """Return the axis of an input's channels, and their number if it is known. `likely` are such numbers."""
    name, dims, shown = tip.info.name, tip.dims, channels_shown(tip)
    if not dims:
        raise OptionError(f"{flag}: {name!r} has no axes that are known. --input-shape can give them.")
    places = [0, 1, 2] if len(dims) == 3 else sorted({min(1, len(dims) - 1), len(dims) - 1})
    fitting = [axis for axis in places if dims[axis] in likely] if len(places) > 1 else places
    if layout:
        axis = OTHER_LAYOUT[layout].index("c")
    elif shown is not None:
        axis = shown.axis
    elif len(fitting) == 1:
        axis = fitting[0]
    else:
        sizes = " or ".join(map(str, sorted(likely)))
        raise OptionError(
            f"{flag}: no convolution shows where {name!r} has its channels, and "
            f"{'several axes have' if fitting else 'no axis for channels has'} the size {sizes}."
        )
    if isinstance(size := dims[axis], int):
        return axis, size
    is_conv = shown is not None and shown.axis == axis and shown.node.op == "Conv"
    weights = shown.node.inputs[1].static_shape if shown and is_conv else None
    return axis, weights[1] * shown.node.attr("group") if shown and weights else None


def token_axis(graph: Graph, tip: Tip, given: int | None) -> int:
    name, dims = tip.info.name, tip.dims
    if dims is None:
        if given is None or given < 0:
            raise OptionError(f"--last-token: the rank of {name!r} is not known. Give the axis: {name}:1")
        return given
    if given is not None:
        if not -len(dims) <= given < len(dims):
            raise OptionError(f"--last-token: {name!r} has {len(dims)} dims, and so no axis {given}.")
        return given % len(dims)
    names = _dim_names(graph, tip, dims)
    batches = [axis for axis, text in enumerate(names) if "batch" in text.lower()]
    positions = [axis for axis, text in enumerate(names) if _POSITIONS.search(text) and axis not in batches]
    if len(positions) == 1:
        return positions[0]
    # Without a named batch, [16, 1, 32] may be 16 steps of one item, or one step of 16.
    if len(dims) == 3 and (batches or dims[1] != 1 or dims[0] == 1):
        return 0 if batches == [1] else 1
    for ids in (v.shape for v in graph.inputs if v.dtype in dtypes.INTEGERS and v.shape and len(dims) < 3):
        if list(ids) == dims[: len(ids)] and len(ids) - 1 not in batches:
            return len(ids) - 1
    raise OptionError(
        f"--last-token: no one axis of {name!r} is known to hold the positions. "
        f"If it has one, give it as in {name}:{max(len(dims) - 2, 0) if len(dims) != 3 else 0}"
    )


def _dim_names(graph: Graph, tip: Tip, dims: list[Dim | None]) -> list[str]:
    """A dim that provably is an input's goes by that one's name: exporters make up those of outputs."""
    known = {
        size: dim.dim_param
        for value in reversed(graph.inputs)
        if value.declared is not None
        for dim, size in zip(value.declared.type.tensor_type.shape.dim, value.shape or (), strict=False)
        if dim.dim_param and not isinstance(size, int)
    }
    declared = dict(enumerate(dim.dim_param for dim in tip.info.type.tensor_type.shape.dim))
    return [known.get(size) or declared.get(axis, "") for axis, size in enumerate(dims)]  # type: ignore[arg-type]
