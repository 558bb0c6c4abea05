"""What is inferred about values, as type protos."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from onnx import GraphProto, TypeProto, ValueInfoProto, helper

from onnxfold.ir.dim_names import DimNames
from onnxfold.ir.graph import Graph
from onnxfold.ir.value import Value

Sizes = tuple[int | None, ...] | None  # A shape as onnx knows it.


def inferred_type(value: Value) -> TypeProto | None:
    """Return the value's type, which must not be changed; None if it is unknown."""
    if value.container is not None or not value.dtype:
        return value.container
    return tensor_type(value.dtype, sizes_of(value))


def sizes_of(value: Value) -> Sizes:
    """Return the shape with its dynamic dims blank."""
    if value.shape is None:
        return None
    return tuple([dim if isinstance(dim, int) and dim < 2**63 else None for dim in value.shape])


@lru_cache(maxsize=1024)
def tensor_type(dtype: int, sizes: tuple[int | str | None, ...] | None) -> TypeProto:
    return helper.make_tensor_type_proto(dtype, sizes)


def complete_type(value: Value, info: ValueInfoProto) -> None:
    """Give an input or output that declares no type the inferred one."""
    if not info.HasField("type") and (proto := inferred_type(value)) is not None:
        info.type.CopyFrom(proto)


def write_value_infos(graph: Graph, into: GraphProto) -> None:
    """Describe the inner values of a rewritten graph. The main graph does so for its bodies too."""
    if graph.owner is None:
        graphs = list(_with_protos(graph, into))
        inners = [inner for inner, _ in graphs]
        names = DimNames(inners, [pair for inner in inners for pair in declarations(inner)])
        for inner, proto in graphs:
            _describe(inner, proto, names)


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


def _describe(graph: Graph, into: GraphProto, names: DimNames) -> None:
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
            elif value.dtype and value.shape and value in names.needed:
                named = tuple([dim if isinstance(dim, int) else names.name(dim) for dim in value.shape])
                add(name=value.name, type=tensor_type(value.dtype, named))
            elif value.dtype:
                add(name=value.name, type=tensor_type(value.dtype, sizes_of(value)))


def _keeps_declaration(value: Value) -> bool:
    """Runtimes have no other source for the type and shape of an unknown operator's output."""
    if value.shape is not None or value.declared is None or value.producer is None:
        return False
    declared = value.declared.type.tensor_type.elem_type
    return value.producer.operator.schema is None and value.dtype in (0, declared)


def declarations(graph: Graph) -> Iterator[tuple[Value, ValueInfoProto]]:
    """Yield what is written back as the source had it."""
    yield from ((value, value.declared) for value in graph.inputs if value.declared is not None)
    yield from zip(graph.outputs, graph.output_infos, strict=True)
    for node in graph:
        if node.operator.schema is None:
            yield from ((v, v.declared) for v in node.outputs if v.declared and _keeps_declaration(v))


def declares_wrong_shape(info: ValueInfoProto, value: Value) -> bool:
    if value.shape is None or not info.type.tensor_type.HasField("shape"):
        return False
    dims = info.type.tensor_type.shape.dim
    return len(dims) != len(value.shape) or any(
        isinstance(size, int) and dim.HasField("dim_value") and dim.dim_value != size
        for size, dim in zip(value.shape, dims, strict=True)
    )


def sizes_in(proto: TypeProto) -> Sizes:
    """Return the sizes that onnx reads in a type, which takes even -1 for one."""
    if not proto.tensor_type.HasField("shape"):
        return None
    return tuple(
        [dim.dim_value if dim.HasField("dim_value") else None for dim in proto.tensor_type.shape.dim]
    )
