"""A node: an operator applied to values, with its attributes decoded on demand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from struct import pack
from typing import TYPE_CHECKING, Any

from onnxfold.ir.attributes import decode_attribute
from onnxfold.ir.tensor import Tensor
from onnxfold.ir.value import Value

if TYPE_CHECKING:
    from onnx import NodeProto

    from onnxfold.ir.graph import Graph
    from onnxfold.ir.operators import Operator


class Node:
    """One operation. Only `Graph` and the methods here change its edges.

    A skipped optional input or output is a `Value` with an empty name, so that `inputs[0]` needs
    no test; `input(i)` gives None for it.
    """

    __slots__ = (
        "_decoded", "_key", "attached", "frozen", "generation", "graph", "inputs", "name", "next", "op",
        "operator", "order", "origin", "output", "outputs", "overrides", "prev", "proto", "subgraphs",
    )  # fmt: skip
    prev: Node
    next: Node
    output: Value  # The first of `outputs`, and unset without any.

    def __init__(
        self,
        operator: Operator,
        graph: Graph,
        inputs: list[Value],
        name: str = "",
        proto: NodeProto | None = None,
        overrides: dict[str, Any] | None = None,
    ) -> None:
        self.operator = operator
        self.op = operator.key
        self.graph = graph
        self.inputs = inputs
        self.outputs: list[Value] = []
        self.name = name
        self.proto = proto  # Source of the attributes and of the fields we only pass on.
        # Attributes that replace the proto's: new values, tensors and graphs. None removes one.
        self.overrides = overrides
        self.subgraphs: Sequence[Graph] = ()
        self.attached = False  # Whether its inputs list it as a reader: not while staged or once removed.
        self.frozen = False  # Exact arithmetic, or exempt: only rules that keep every bit may touch it.
        self.order = 0  # Rises along the graph, so that positions compare at once.
        self.origin = -1  # The number of the source node that this one descends from.
        self.generation = 0  # How many rewrites led to it.
        self._decoded: dict[str, Any] | None = None
        self._key: tuple[Any, ...] | None = None

    @property
    def version(self) -> int:
        """The opset in which this form of the operator appeared."""
        return self.operator.version

    @property
    def label(self) -> str:
        """A name by which a user can find the node."""
        return self.name or f"{self.operator.name} -> {next((v.name for v in self.outputs if v.name), '')}"

    def input(self, index: int) -> Value | None:
        """Return an optional input, or None if it is not given."""
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def used_output(self, index: int) -> Value | None:
        """Return an output if it exists and something reads it."""
        return self.outputs[index] if index < len(self.outputs) and self.outputs[index].uses else None

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that are set, without the schema's defaults. Do not change it."""
        decoded = self._decoded
        if decoded is None:
            decoded = {a.name: decode_attribute(a) for a in self.proto.attribute[:]} if self.proto else {}
            if self.overrides:
                decoded = {name: v for name, v in (decoded | self.overrides).items() if v is not None}
            self._decoded = decoded
        return decoded

    def attr(self, name: str, fallback: Any = None) -> Any:
        """Return an attribute, else its default in the schema, else the fallback."""
        value = (self._decoded or self.attributes).get(name)
        return self.operator.defaults.get(name, fallback) if value is None else value

    def ints(self, name: str, index: int) -> list[int] | None:
        """Read integers that moved from an attribute to an input, such as `axes`, at any opset.

        Returns an empty list where they are not given, and None where they are not constant.
        """
        value = self.input(index)
        return list(self.attributes.get(name, ())) if value is None else value.ints

    def attribute_key(self) -> tuple[Any, ...]:
        """Return a key that is equal for equal attributes, whether defaults are spelt out or not."""
        if self._key is None:
            keys = [(name, _exact_key(value)) for name, value in self.attributes.items()]
            defaults = self.operator.defaults if keys else {}
            self._key = tuple(sorted(item for item in keys if item[1] != _exact_key(defaults.get(item[0]))))
        return self._key

    def set_attribute(self, name: str, value: Any) -> None:
        """Change an attribute in place; None removes it. For whole-graph steps, never for rules."""
        self.overrides = (self.overrides or {}) | {name: value}
        self._decoded = self._key = None

    def set_operator(self, operator: Operator) -> None:
        """Change the operator in place. For whole-graph steps, never for rules."""
        self.operator, self.op, self._key = operator, operator.key, None

    def set_input(self, index: int, value: Value) -> None:
        """Redirect one input in place. For the driver and whole-graph steps, never for rules."""
        if self.attached:
            del self.inputs[index].uses[self, index]
            value.uses[self, index] = None
        if self is self.graph.sink:
            self.graph.swap_returned(self.inputs[index], value)
        self.inputs[index] = value

    def add_output(self, name: str) -> Value:
        value = Value(name, self.graph, self)
        self.outputs.append(value)
        self.output = self.outputs[0]
        return value

    def adopt(self, subgraphs: Sequence[Graph]) -> None:
        """Become the owner of the graphs among the attributes."""
        self.subgraphs = subgraphs
        for subgraph in subgraphs:
            subgraph.owner = self

    def walk(self) -> Iterator[Node]:
        """Yield this node and every node and sink inside it."""
        yield self
        for subgraph in self.subgraphs:
            for node in subgraph:
                yield from node.walk()
            yield subgraph.sink

    def captures(self) -> list[Value]:
        """Return the outer values that the subgraphs read."""
        inner = [node for node in self.walk() if node is not self]
        graphs = {node.graph for node in inner}
        return list(dict.fromkeys(v for n in inner for v in n.inputs if v.name and v.graph not in graphs))

    def attach(self) -> None:
        """Register as a reader of the inputs, and so for the nodes inside."""
        for node in self.walk() if self.subgraphs else (self,):
            if not node.attached:
                node.attached = True
                for index, value in enumerate(node.inputs):
                    value.uses[node, index] = None

    def detach(self) -> None:
        for node in self.walk() if self.subgraphs else (self,):
            if node.attached:
                node.attached = False
                for index, value in enumerate(node.inputs):
                    del value.uses[node, index]

    def within(self, graph: Graph) -> Node | None:
        """Return this node, or the one that holds it, in `graph`; None if it lies outside."""
        node: Node | None = self
        while node is not None and node.graph is not graph:
            node = node.graph.owner
        return node

    def can_read(self, value: Value) -> bool:
        """Tell whether the value is computed before this node, and no foreign body lies between them."""
        holder: Node | None = self
        while holder is not None and holder.graph is not value.graph:
            holder = None if holder.graph.is_foreign and value.const is None else holder.graph.owner
        return holder is not None and (value.producer is None or value.producer.order < holder.order)

    def __repr__(self) -> str:
        return f"{[v.name for v in self.outputs]} = {self.op}({', '.join(repr(v.name) for v in self.inputs)})"


def _exact_key(value: Any) -> Any:
    """Floats go by their bits, which tells -0.0 from 0.0 and makes NaN equal to itself."""
    if isinstance(value, tuple):
        return (float, pack(f"{len(value)}d", *value)) if value and isinstance(value[0], float) else value
    if isinstance(value, float):
        return float, value.hex()
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, Tensor):
        return value.content_key()
    return value.SerializeToString() if hasattr(value, "SerializeToString") else value
