"""Find tensors in every place where a model can hold one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto


class Place(Enum):
    MAIN_GRAPH = auto()
    SUBGRAPH = auto()
    PASSED_ON = auto()  # The IR keeps these as protos: in functions, sparse tensors and the like.


Found = tuple[TensorProto, Place]


def find_tensors(model: ModelProto) -> Iterator[Found]:
    yield from _in_graph(model.graph, Place.MAIN_GRAPH)
    for function in model.functions:
        yield from _in_nodes(function.node, Place.PASSED_ON)
        yield from _in_attributes(function.attribute_proto, Place.PASSED_ON)
    for training in model.training_info:
        yield from _in_graph(training.initialization, Place.PASSED_ON)
        yield from _in_graph(training.algorithm, Place.PASSED_ON)


def _in_graph(graph: GraphProto, place: Place) -> Iterator[Found]:
    yield from ((tensor, place) for tensor in graph.initializer)
    yield from _in_sparse(graph.sparse_initializer)
    yield from _in_nodes(graph.node, place)


def _in_sparse(tensors: Iterable[SparseTensorProto]) -> Iterator[Found]:
    return ((part, Place.PASSED_ON) for sparse in tensors for part in (sparse.values, sparse.indices))


def _in_nodes(nodes: Iterable[NodeProto], place: Place) -> Iterator[Found]:
    return _in_attributes((attribute for node in nodes for attribute in node.attribute[:]), place)


def _in_attributes(attributes: Iterable[AttributeProto], place: Place) -> Iterator[Found]:
    for attribute in attributes:
        match attribute.type:
            case AttributeProto.TENSOR:
                yield attribute.t, place
            case AttributeProto.GRAPH | AttributeProto.GRAPHS:
                inner = Place.SUBGRAPH if place is Place.MAIN_GRAPH else place
                for graph in [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs:
                    yield from _in_graph(graph, inner)
            case AttributeProto.TENSORS:
                yield from ((tensor, Place.PASSED_ON) for tensor in attribute.tensors)
            case AttributeProto.SPARSE_TENSOR | AttributeProto.SPARSE_TENSORS:
                yield from _in_sparse([attribute.sparse_tensor, *attribute.sparse_tensors])
