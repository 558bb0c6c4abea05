"""A value: an edge of the graph, with its readers and all that is proved about it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from onnxfold.ir import dtypes

if TYPE_CHECKING:
    from onnx import SparseTensorProto, TypeProto, ValueInfoProto

    from onnxfold.ir.dim import Dim, Shape
    from onnxfold.ir.dtypes import Array
    from onnxfold.ir.graph import Graph
    from onnxfold.ir.node import Node
    from onnxfold.ir.tensor import Tensor

# Shapes, axes and pads fit well within this; longer integer tensors are data.
MAX_SYMBOLIC_SIZE = 1024


class Value:
    """An input, an initializer or a node's output.

    Facts (`dtype`, `shape`, `symbolic`, `container`, `const`) hold on every run that succeeds.
    What the file only claims is kept apart, in `declared`.
    """

    __slots__ = (
        "const", "container", "declared", "dtype", "graph", "name", "producer", "shape", "stored",
        "symbolic", "uses",
    )  # fmt: skip

    def __init__(self, name: str, graph: Graph, producer: Node | None = None) -> None:
        self.name = name
        self.graph = graph
        self.producer = producer
        # (reader, input position), as an ordered set. Subgraph nodes and graph sinks are readers too.
        self.uses: dict[tuple[Node, int], None] = {}
        self.dtype = dtypes.UNKNOWN
        self.shape: Shape | None = None  # None: the rank is unknown.
        self.symbolic: tuple[Dim, ...] | None = None  # A small integer tensor's elements, flattened.
        self.container: TypeProto | None = None  # The type of a sequence, map, optional or sparse value.
        self.const: Tensor | None = None
        # An initializer's payload. It is not `const` where a caller can override it, or it is sparse.
        self.stored: Tensor | SparseTensorProto | None = None
        self.declared: ValueInfoProto | None = None

    def set_const(self, tensor: Tensor) -> None:
        self.const, self.dtype, self.shape = tensor, tensor.dtype, tensor.shape

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every dim is a number."""
        for dim in self.shape or ():
            if type(dim) is not int:
                return None
        return self.shape  # type: ignore[return-value]

    @property
    def array(self) -> Array | None:
        """A constant's contents. For weights, ask `const` for a summary or derive from it instead."""
        return None if self.const is None else self.const.numpy()

    @property
    def ints(self) -> list[int] | None:
        """The flattened elements of a small integer constant, such as axes or a shape."""
        const = self.const
        if const is None or const.dtype not in dtypes.INTEGERS or const.size > MAX_SYMBOLIC_SIZE:
            return None
        return const.numpy().reshape(-1).tolist()

    @property
    def scalar(self) -> Any:
        """The Python number in a constant of one element, at any rank; else None."""
        const = self.const
        return None if const is None or const.size != 1 else const.numpy().item()

    @property
    def users(self) -> list[Node]:
        """The distinct readers. A graph's sink, whose `op` is empty, stands for its outputs."""
        return list({node: None for node, _ in self.uses})

    @property
    def is_output(self) -> bool:
        """Whether the value's own graph returns it."""
        return self in self.graph.returned

    def made_by(self, *ops: str) -> Node | None:
        """Return the producer, if it is one of these operators and rules may look into it."""
        node = self.producer
        return node if node is not None and node.op in ops and not node.frozen else None

    def sole_producer(self, *ops: str) -> Node | None:
        """Like `made_by`, but only if this value is read once, in its own graph, and no other output is."""
        node = self.producer
        if node is None or node.op not in ops or node.frozen or len(self.uses) != 1:
            return None
        if next(iter(self.uses))[0].graph is not self.graph:
            return None  # Merging the two would move work into a body, which may run many times.
        return node if all(out is self or not out.uses for out in node.outputs) else None

    def sole_user(self, *ops: str) -> Node | None:
        """Return the only reader, if it is one of these operators and in this value's graph."""
        if len(self.uses) != 1:
            return None
        ((node, _),) = self.uses
        return node if node.op in ops and not node.frozen and node.graph is self.graph else None

    def __repr__(self) -> str:
        dims = "[...]" if self.shape is None else list(self.shape)
        return f"{self.name!r}: {dtypes.name(self.dtype)}{dims}"
