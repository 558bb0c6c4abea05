"""One value for each small constant, so that CSE sees equal operands in the nodes that read equal ones."""

from __future__ import annotations

from collections.abc import Hashable

from onnxfold.ir import Graph, Tensor, Value
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.rewrite.names import NameSupply


class ConstantPool:
    """While passes run, every constant belongs to the main graph, where all nodes can read it."""

    def __init__(self, graph: Graph, names: NameSupply) -> None:
        self._graph = graph
        self._names = names
        self._values: dict[Hashable, Value] = {}
        self.unnamed: set[Value] = set()  # Made here, and free to take the name of what they replace.

    def canonical(self, value: Value) -> Value:
        """Return the first small constant seen with this one's contents."""
        assert value.const is not None
        return self._values.setdefault(value.const.content_key(), value)

    def get(self, tensor: Tensor, stem: str = "const") -> Value:
        """Return a value for the tensor. It joins the graph when a commit makes something read it."""
        key = tensor.content_key() if tensor.nbytes <= SMALL_BYTES else None
        value = self._values.get(key) if key else None
        if value is None or value.const is None:
            value = Value(self._names.fresh(stem), self._graph)
            value.set_const(tensor)
            if key:
                self._values[key] = value
                self.unnamed.add(value)
        return value
