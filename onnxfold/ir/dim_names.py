"""Names for the dynamic dims in `value_info`, where a runtime would otherwise pass on a misleading one.

onnxruntime spreads declared names through the graph, and lets tensors share a buffer if their names agree.
It does not check that inputs agree on a name. So a name that stands for several sizes must stop at the first
node. Other dims stay blank: given names, onnxruntime picks slower fusions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count

from onnx import ValueInfoProto

from onnxfold.ir.dim import Dim
from onnxfold.ir.graph import Graph
from onnxfold.ir.node import Node
from onnxfold.ir.value import Value


class DimNames:
    """Gives dims the same name only if they are proved equal."""

    def __init__(self, graphs: Sequence[Graph], declarations: Iterable[tuple[Value, ValueInfoProto]]) -> None:
        meanings: dict[str, set[Hashable]] = defaultdict(set)
        bearers: dict[str, list[Value]] = defaultdict(list)
        for value, info in declarations:
            dims = info.type.tensor_type.shape.dim
            sizes = value.shape if value.rank == len(dims) else None
            for axis, dim in enumerate(dims):
                if dim.dim_param:
                    meanings[dim.dim_param].add(sizes[axis] if sizes else (value, axis))
                    # Nothing inside the graph can take a name from an output that nothing reads.
                    if any(reader.op for reader, _ in value.uses) or value.graph.owner is not None:
                        bearers[dim.dim_param].append(value)
        # onnx marks unknown sizes so, and runtimes that solve for names, such as tract, pass over them.
        self._unused: Iterator[str] = (name for n in count() if (name := f"unk__{n}") not in meanings)
        self._names: dict[Dim, str] = {}
        self.misleading = {
            value for name, values in bearers.items() if len(meanings[name]) > 1 for value in values
        }
        self.needed = {
            value for graph in graphs for node in graph if _is_misnamed(node) for value in node.outputs
        }
        self.misleading.update(value for value in self.needed if value.shape is None or value.is_output)
        if self.misleading:
            self.needed |= _first_described(graphs, self.misleading)

    def name(self, dim: Dim) -> str:
        if dim not in self._names:
            self._names[dim] = next(self._unused)
        return self._names[dim]


def _is_misnamed(node: Node) -> bool:
    """Tell whether onnx may give an axis of a result the name of another size."""
    if node.op in ("Einsum", "PRelu"):  # It takes the first operand's, which may be broadcast.
        dynamic = [value.shape for value in node.inputs if value.static_shape is None]
        kept = node.output.shape or ()
        return len(dynamic) > 1 and any(
            shape is None or any(not isinstance(dim, int) and dim not in kept for dim in shape)
            for shape in dynamic
        )
    # It ignores the cut of such a Slice, and takes the shapes of such an If's branches for one.
    return (node.op == "Slice" and node.version == 10) or (node.op == "If" and node.version < 11)


def _first_described(graphs: Sequence[Graph], misleading: set[Value]) -> set[Value]:
    """Return the values that a misleading name reaches. Those that pass it on join `misleading`."""
    reached: set[Value] = set()
    for graph in graphs:
        if graph.owner is not None:
            misleading.update(graph.inputs)
        for node in graph:
            if node.subgraphs or not misleading.isdisjoint(node.inputs):
                reached.update(node.outputs)
                misleading.update(value for value in node.outputs if value.shape is None or value.is_output)
    return reached
