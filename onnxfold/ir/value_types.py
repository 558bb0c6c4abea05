"""What is inferred about values, as type protos."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, islice

from onnx import GraphProto, TypeProto, ValueInfoProto

from onnxfold.ir.dim import Dim, Poly, Shape, symbol
from onnxfold.ir.graph import Graph
from onnxfold.ir.node import Node
from onnxfold.ir.value import Value


def inferred_type(value: Value) -> TypeProto | None:
    """Return the value's type, with symbolic dims left blank; None if the type is unknown."""
    if value.container is not None or not value.dtype:
        return value.container
    proto = TypeProto()
    proto.tensor_type.elem_type = value.dtype
    if value.shape is not None:
        shape = proto.tensor_type.shape
        shape.SetInParent()
        for dim in value.shape:
            if isinstance(dim, int):
                shape.dim.add(dim_value=dim)
            else:
                shape.dim.add()
    return proto


def complete_type(value: Value, info: ValueInfoProto) -> None:
    """Give an input or output that declares no type the inferred one."""
    if not info.HasField("type") and (proto := inferred_type(value)) is not None:
        info.type.CopyFrom(proto)


def write_value_infos(graph: Graph, into: GraphProto) -> None:
    """Describe the inner values of a rewritten graph. The main graph does so for its bodies too."""
    if graph.owner is None:
        graphs = list(_with_protos(graph, into))
        describer = _Describer([graph for graph, _ in graphs])
        for inner, proto in graphs:
            describer.describe(inner, proto)


def _with_protos(graph: Graph, proto: GraphProto) -> Iterator[tuple[Graph, GraphProto]]:
    yield graph, proto
    for index, node in enumerate(graph):
        for attribute in proto.node[index].attribute if node.subgraphs else ():
            held = node.attributes.get(attribute.name)
            if isinstance(held, Graph):
                yield from _with_protos(held, attribute.g)
            elif attribute.graphs and held is not None:
                for body, body_proto in zip(held, attribute.graphs, strict=True):
                    yield from _with_protos(body, body_proto)


class _Describer:
    """Writes `value_info`. onnxruntime shares buffers by dim names, so a name stands for one dim only."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._types: dict[tuple[int, Shape | None], TypeProto] = {}
        # Shapes would let a checker or a runtime find a flaw of the source that it used to overlook.
        self._with_shapes = not any(map(_contradicts_itself, graphs))
        self._names: dict[Dim, str] = {}
        self._taken = {
            dim.dim_param
            for graph in graphs
            for _, info in _declarations(graph)
            for dim in info.type.tensor_type.shape.dim
        }
        self._numbers = count()

    def describe(self, graph: Graph, into: GraphProto) -> None:
        add, returned = into.value_info.add, graph.returned
        for node in graph:
            for value in node.outputs:
                if not value.name or value in returned or value.const is not None:
                    continue
                if _keeps_declaration(value):
                    info = add()
                    info.CopyFrom(value.declared)  # type: ignore[arg-type]
                    info.name = value.name
                elif value.container is not None:
                    add(name=value.name, type=value.container)
                elif value.dtype:
                    shape = value.shape if self._with_shapes else None
                    if shape is not None and len(shape) == 3 and _is_added_before_a_norm(value):
                        shape = tuple(dim if isinstance(dim, int) else symbol() for dim in shape)
                    add(name=value.name, type=self._type(value.dtype, shape))

    def _type(self, dtype: int, shape: Shape | None) -> TypeProto:
        proto = self._types.get((dtype, shape))
        if proto is None:
            proto = self._types[dtype, shape] = TypeProto()
            proto.tensor_type.elem_type = dtype
            if shape is not None:
                proto.tensor_type.shape.SetInParent()
            for dim in shape or ():
                if isinstance(dim, int):
                    proto.tensor_type.shape.dim.add(dim_value=dim)
                else:
                    proto.tensor_type.shape.dim.add(dim_param=self._name(dim))
        return proto

    def _name(self, dim: Poly) -> str:
        """Use onnx's own prefix for made-up names: tract takes any other for a size that differs from all."""
        if dim not in self._names:
            stem = dim.atom.name if dim.atom is not None else ""
            name = f"unk__{stem if stem.isidentifier() and stem.isascii() else next(self._numbers)}"
            while name in self._taken:
                name = f"unk__{next(self._numbers)}"
            self._taken.add(name)
            self._names[dim] = name
        return self._names[dim]


def _is_added_before_a_norm(value: Value) -> bool:
    """Such a value gets dim names of its own.

    Given equal names on both sides of the Add, onnxruntime makes a SkipLayerNormalization, which on a CPU
    takes about four times as long as the two nodes.
    """
    add = value.sole_user("Add")
    if add is None or any(other.const is not None for other in add.inputs):
        return False
    readers = islice(add.output.uses, 8)
    return any(reader.operator.name in ("LayerNormalization", "ReduceMean") for reader, _ in readers)


def _keeps_declaration(value: Value) -> bool:
    """Runtimes have no other source for the type and shape of an unknown operator's output."""
    if value.shape is not None or value.declared is None or value.producer is None:
        return False
    declared = value.declared.type.tensor_type.elem_type
    return value.producer.operator.schema is None and value.dtype in (0, declared)


def _declarations(graph: Graph) -> Iterator[tuple[Value, ValueInfoProto]]:
    """Yield what is written back as the source had it."""
    yield from ((value, value.declared) for value in graph.inputs if value.declared is not None)
    yield from zip(graph.outputs, graph.output_infos, strict=True)
    for node in graph:
        if node.operator.schema is None:
            yield from ((v, v.declared) for v in node.outputs if v.declared and _keeps_declaration(v))


def _contradicts_itself(graph: Graph) -> bool:
    """Tell whether a declared shape is wrong, or a body has a node that seems unable to run."""
    for value, info in _declarations(graph):
        if value.shape is not None and info.type.tensor_type.HasField("shape"):
            dims = info.type.tensor_type.shape.dim
            if len(dims) != len(value.shape) or any(
                isinstance(size, int) and dim.HasField("dim_value") and dim.dim_value != size
                for size, dim in zip(value.shape, dims, strict=True)
            ):
                return True
    return graph.owner is not None and any(map(_seems_unable_to_run, graph))


def _seems_unable_to_run(node: Node) -> bool:
    if node.operator.schema is None or node.subgraphs or not node.outputs:
        return False
    is_unknown = node.output.shape is None and node.output.container is None
    return is_unknown and all(value.shape is not None for value in node.inputs if value.name)
