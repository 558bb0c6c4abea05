"""What is inferred about values, as type protos."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from onnx import GraphProto, TypeProto, ValueInfoProto, helper

from onnxfold.ir.graph import Graph
from onnxfold.ir.node import Node
from onnxfold.ir.value import Value


def inferred_type(value: Value) -> TypeProto | None:
    """Return the value's type, which must not be changed; None if it is unknown."""
    if value.container is not None or not value.dtype:
        return value.container
    return _tensor_type(value.dtype, _sizes(value))


def _sizes(value: Value) -> tuple[int | None, ...] | None:
    """Leave dynamic dims blank. Given names, onnxruntime picks slower fusions and shares more buffers."""
    if value.shape is None:
        return None
    return tuple([dim if isinstance(dim, int) and dim < 2**63 else None for dim in value.shape])


@lru_cache(maxsize=1024)
def _tensor_type(dtype: int, sizes: tuple[int | None, ...] | None) -> TypeProto:
    return helper.make_tensor_type_proto(dtype, sizes)


def complete_type(value: Value, info: ValueInfoProto) -> None:
    """Give an input or output that declares no type the inferred one."""
    if not info.HasField("type") and (proto := inferred_type(value)) is not None:
        info.type.CopyFrom(proto)


def write_value_infos(graph: Graph, into: GraphProto) -> None:
    """Describe the inner values of a rewritten graph. The main graph does so for its bodies too."""
    if graph.owner is None:
        graphs = list(_with_protos(graph, into))
        # Shapes would let a checker or a runtime find a flaw of the source that it used to overlook.
        with_shapes = not any(_contradicts_itself(inner) for inner, _ in graphs)
        for inner, proto in graphs:
            _describe(inner, proto, with_shapes)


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


def _describe(graph: Graph, into: GraphProto, with_shapes: bool) -> None:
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
                add(name=value.name, type=_tensor_type(value.dtype, _sizes(value) if with_shapes else None))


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
    if any(declares_wrong_shape(info, value) for value, info in _declarations(graph)):
        return True
    return graph.owner is not None and any(map(_seems_unable_to_run, graph))


def declares_wrong_shape(info: ValueInfoProto, value: Value) -> bool:
    if value.shape is None or not info.type.tensor_type.HasField("shape"):
        return False
    dims = info.type.tensor_type.shape.dim
    return len(dims) != len(value.shape) or any(
        isinstance(size, int) and dim.HasField("dim_value") and dim.dim_value != size
        for size, dim in zip(value.shape, dims, strict=True)
    )


def _seems_unable_to_run(node: Node) -> bool:
    if node.operator.schema is None or node.subgraphs or not node.outputs:
        return False
    is_unknown = node.output.shape is None and node.output.container is None
    return is_unknown and all(value.shape is not None for value in node.inputs if value.name)
