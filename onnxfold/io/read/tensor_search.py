"""Find tensors in every place where a model can hold one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from onnxfold.io.read.parsing import Parsed


class Place(Enum):
    MAIN_GRAPH = auto()
    SUBGRAPH = auto()
    PASSED_ON = auto()  # The IR keeps these as protos: in functions, sparse tensors and the like.


Found = tuple[TensorProto, Place]


def find_tensors(parsed: Parsed, lifted: bool = False) -> Iterator[Found]:
    """Yield each tensor that is external or passed on, with `lifted` each lifted one, and others on the way.

    The main graph's nodes, which are many, are searched only while one of those may remain.
    """
    left = parsed.max_to_find + (len(parsed.markers.items) if lifted else 0)

    def is_wanted(tensor: TensorProto) -> bool:
        is_external = tensor.data_location == TensorProto.EXTERNAL
        return is_external or (lifted and parsed.markers.get(tensor.raw_data) is not None)

    for found in _outside_nodes(parsed.proto):
        left -= is_wanted(found[0])
        yield found
    for found in _in_nodes(parsed.proto.graph.node if left > 0 else (), Place.MAIN_GRAPH):
        left -= is_wanted(found[0])
        yield found
        if left <= 0:
            return


def _outside_nodes(model: ModelProto) -> Iterator[Found]:
    yield from _stored(model.graph, Place.MAIN_GRAPH)
    for function in model.functions:
        yield from _in_nodes(function.node, Place.PASSED_ON)
        yield from _in_attributes(function.attribute_proto, Place.PASSED_ON)
    for training in model.training_info:
        for graph in (training.initialization, training.algorithm):
            yield from _stored(graph, Place.PASSED_ON)
            yield from _in_nodes(graph.node, Place.PASSED_ON)


def _stored(graph: GraphProto, place: Place) -> Iterator[Found]:
    yield from ((tensor, place) for tensor in graph.initializer)
    yield from _in_sparse(graph.sparse_initializer)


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
                    yield from _stored(graph, inner)
                    yield from _in_nodes(graph.node, inner)
            case AttributeProto.TENSORS:
                yield from ((tensor, Place.PASSED_ON) for tensor in attribute.tensors)
            case AttributeProto.SPARSE_TENSOR | AttributeProto.SPARSE_TENSORS:
                yield from _in_sparse([attribute.sparse_tensor, *attribute.sparse_tensors])
