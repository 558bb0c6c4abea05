"""What onnx's own inference makes of the source. It takes a pass over the whole model, so ask rarely."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto, TensorProto, checker, shape_inference

from onnxfold.ir.model import walk_protos
from onnxfold.ir.value_types import Sizes, sizes_in

_REFUSALS = (shape_inference.InferenceError, checker.ValidationError, EncodeError, ValueError, RuntimeError)


class SourceView:
    def __init__(self, source: ModelProto) -> None:
        self._source = source

    @cached_property
    def is_accepted(self) -> bool:
        """Whether the checker's strict inference finds no fault."""
        try:
            shape_inference.infer_shapes(self._source, strict_mode=True)
        except _REFUSALS:
            return False
        return True

    @cached_property
    def _inferred(self) -> list[GraphProto]:
        try:
            return list(_graphs(shape_inference.infer_shapes(self._source).graph))
        except _REFUSALS:
            return []

    @cached_property
    def float16(self) -> set[str]:
        infos = [info for graph in self._inferred for info in (*graph.value_info, *graph.output)]
        return {info.name for info in infos if info.type.tensor_type.elem_type == TensorProto.FLOAT16}

    @cached_property
    def sizes(self) -> dict[str, Sizes]:
        """The sizes by value name. A name that several bodies use for different shapes has none."""
        found: dict[str, Sizes] = {}
        for graph in self._inferred:
            own = {info.name: sizes_in(info.type) for info in (*graph.input, *graph.output)}
            for info in graph.value_info:
                own[info.name] = sizes_in(info.type) or own.get(info.name, sizes_in(info.type))
            for name, sizes in own.items():
                found[name] = sizes if found.get(name, sizes) == sizes else None
        return found

    @cached_property
    def constants(self) -> set[str]:
        main = self._source.graph
        names = {tensor.name for graph in _graphs(main) for tensor in graph.initializer}
        return names.union(*[node.output for node in walk_protos(main.node) if node.op_type == "Constant"])


def _graphs(main: GraphProto) -> Iterator[GraphProto]:
    yield main
    for node in walk_protos(main.node):
        for attribute in node.attribute:
            yield from [attribute.g] if attribute.HasField("g") else attribute.graphs
