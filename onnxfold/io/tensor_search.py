"""Find tensors in every place where a model can hold one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from onnxfold.io.parsing import Parsed

# A tensor, and whether the IR reads it. The others it only passes on, as protos.
Found = tuple[TensorProto, bool]


def find_tensors(parsed: Parsed, lifted: bool = False) -> Iterator[Found]:
    """Yield every external tensor, with `lifted` every lifted one, and others met on the way.

    The main graph's nodes, which are many, are searched only while one of those may remain.
    """
    left = parsed.max_external + (len(parsed.markers.items) if lifted else 0)

    def is_wanted(tensor: TensorProto) -> bool:
        is_external = tensor.data_location == TensorProto.EXTERNAL
        return is_external or (lifted and parsed.markers.get(tensor.raw_data) is not None)

    for found in _outside_nodes(parsed.proto):
        left -= is_wanted(found[0])
        yield found
    for found in _in_nodes(parsed.proto.graph.node if left > 0 else (), True):
        left -= is_wanted(found[0])
        yield found
        if left <= 0:
            return


def _outside_nodes(model: ModelProto) -> Iterator[Found]:
    yield from _stored(model.graph, True)
    for function in model.functions:
        yield from _in_nodes(function.node, False)
        yield from _in_attributes(function.attribute_proto, False)
    for training in model.training_info:
        for graph in (training.initialization, training.algorithm):
            yield from _stored(graph, False)
            yield from _in_nodes(graph.node, False)


def _stored(graph: GraphProto, is_read: bool) -> Iterator[Found]:
    yield from ((tensor, is_read) for tensor in graph.initializer)
    yield from _in_sparse(graph.sparse_initializer)


def _in_sparse(tensors: Iterable[SparseTensorProto]) -> Iterator[Found]:
    return ((part, False) for sparse in tensors for part in (sparse.values, sparse.indices))


def _in_nodes(nodes: Iterable[NodeProto], is_read: bool) -> Iterator[Found]:
    return _in_attributes((attribute for node in nodes for attribute in node.attribute[:]), is_read)


def _in_attributes(attributes: Iterable[AttributeProto], is_read: bool) -> Iterator[Found]:
    for attribute in attributes:
        match attribute.type:
            case AttributeProto.TENSOR:
                yield attribute.t, is_read
            case AttributeProto.GRAPH | AttributeProto.GRAPHS:
                for graph in [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs:
                    yield from _stored(graph, is_read)
                    yield from _in_nodes(graph.node, is_read)
            case AttributeProto.TENSORS:
                yield from ((tensor, False) for tensor in attribute.tensors)
            case AttributeProto.SPARSE_TENSOR | AttributeProto.SPARSE_TENSORS:
                yield from _in_sparse([attribute.sparse_tensor, *attribute.sparse_tensors])
