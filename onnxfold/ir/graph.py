"""A graph: nodes in a linked list that is always in topological order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from onnx import GraphProto, ValueInfoProto

from onnxfold.ir.node import Node
from onnxfold.ir.operators import DEFAULT_DOMAINS, Operator
from onnxfold.ir.tensor import Tensor
from onnxfold.ir.value import Value

_SINK = Operator("", "", 0, opaque=True)
_SINK.key = ""
_ORDER_GAP = 1 << 24
_LAST_ORDER = 1 << 62
_CONTROL_FLOW = dict.fromkeys(DEFAULT_DOMAINS, ("If", "Loop", "Scan", "SequenceMap"))


class Graph:
    """The main graph, or a body of an If, Loop or Scan.

    The outputs are the inputs of `sink`, a node that closes the list, so they count as uses.
    Output names of the main graph are in `output_infos`, and go onto the values at export.
    """

    __slots__ = ("_count", "initializers", "inputs", "output_infos", "owner", "proto", "returned", "sink")

    def __init__(self, proto: GraphProto | None = None) -> None:
        self.proto = proto  # Source of the name, the documentation and the fields we only pass on.
        self.owner: Node | None = None
        self.inputs: list[Value] = []
        self.initializers: dict[Value, None] = {}  # An ordered set; `Value.stored` has the payloads.
        self.output_infos: list[ValueInfoProto] = []
        self.returned: Counter[Value] = Counter()
        self.sink = Node(_SINK, self, [])
        self.sink.prev = self.sink.next = self.sink
        self.sink.order = _LAST_ORDER
        self._count = 0

    @property
    def outputs(self) -> Sequence[Value]:
        return self.sink.inputs

    @property
    def parent(self) -> Graph | None:
        return None if self.owner is None else self.owner.graph

    @property
    def is_foreign(self) -> bool:
        """Whether this is the body of an operator outside the standard, which may rely on its interface."""
        return self.owner is not None and self.owner.operator.name not in _CONTROL_FLOW.get(
            self.owner.operator.domain, ()
        )

    @property
    def node_count(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Node]:
        """Yield the nodes in order. The current one may be removed meanwhile."""
        node = self.sink.next
        while node is not self.sink:
            following = node.next
            yield node
            node = following

    def graphs(self) -> list[Graph]:
        """Return this graph and all inside it, outer ones first."""
        found = [self]
        for graph in found:
            found += [subgraph for node in graph if node.subgraphs for subgraph in node.subgraphs]
        return found

    def all_nodes(self) -> list[Node]:
        """Return the nodes of this graph and of all inside it."""
        return [node for graph in self.graphs() for node in graph]

    def values(self) -> Iterator[Value]:
        """Yield each value that this graph itself defines."""
        inputs = set(self.inputs)
        yield from self.inputs
        yield from (value for value in self.initializers if value not in inputs)
        yield from (value for node in self for value in node.outputs if value.name)

    def add_input(self, name: str) -> Value:
        value = Value(name, self)
        self.inputs.append(value)
        return value

    def add_constant(self, name: str, tensor: Tensor) -> Value:
        value = Value(name, self)
        value.set_const(tensor)
        self.add_initializer(value)
        return value

    def add_initializer(self, value: Value) -> None:
        """Store a constant here, taking it from the graph that held it."""
        value.graph.initializers.pop(value, None)
        value.graph, value.producer, value.stored = self, None, value.const
        self.initializers[value] = None

    def set_outputs(self, values: Sequence[Value], infos: Sequence[ValueInfoProto] | None = None) -> None:
        """Replace the outputs. An info without a type gets the inferred one at export."""
        attached = self.sink.attached
        self.sink.detach()
        self.sink.inputs = list(values)
        self.returned = Counter(values)
        self.output_infos = [ValueInfoProto(name=v.name) for v in values] if infos is None else list(infos)
        if attached:
            self.sink.attach()

    def swap_returned(self, old: Value, new: Value) -> None:
        self.returned[new] += 1
        self.returned[old] -= 1
        if not self.returned[old]:
            del self.returned[old]

    def append(self, node: Node) -> None:
        self.insert_before(self.sink, node)

    def insert_before(self, anchor: Node, node: Node) -> None:
        """Link a node in. It becomes a reader of its inputs unless this graph is still staged."""
        before = anchor.prev
        node.prev, node.next = before, anchor
        before.next = anchor.prev = node
        self._count += 1
        low = 0 if before is self.sink else before.order
        # A small step leaves room for the many nodes that usually follow before the same anchor.
        node.order = low + (_ORDER_GAP if anchor is self.sink else (anchor.order - low + 15) // 16)
        if node.order >= anchor.order:
            self._spread_from(node, low)
        if self.sink.attached:
            node.attach()

    def _spread_from(self, first: Node, low: int) -> None:
        """Renumber the shortest run that has room, which keeps inserting cheap on average."""
        run = [first]
        while (end := run[-1].next) is not self.sink and end.order - low <= 16 * len(run) ** 2:
            run.append(end)
        step = _ORDER_GAP if end is self.sink else (end.order - low) // (len(run) + 1)
        for position, node in enumerate(run, 1):
            node.order = low + position * step

    def remove(self, node: Node) -> None:
        node.prev.next, node.next.prev = node.next, node.prev
        self._count -= 1
        node.detach()
