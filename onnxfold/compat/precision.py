"""The changes of precision that the peers' callers count on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnxfold.compat.keywords import cannot_honour
from onnxfold.ir import dtypes
from onnxfold.ir.model import walk_protos

# The attributes of standard operators that hold an element type.
_TYPE_ATTRIBUTES = (
    "dtype",
    "output_datatype",
    "output_dtype",
    "precision",
    "softmax_precision",
    "stash_type",
    "to",
)


def widen(model: ModelProto) -> None:
    """Make float32 of all float16, in the interface too. No weight changes its value."""
    for part in list(_parts(model)):
        if isinstance(part, TensorProto) and part.data_type == TensorProto.FLOAT16:
            part.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(part).astype(np.float32), part.name))
        elif isinstance(part, TypeProto.Tensor | TypeProto.SparseTensor):
            if part.elem_type == TensorProto.FLOAT16:
                part.elem_type = TensorProto.FLOAT
        elif isinstance(part, NodeProto):
            if part.op_type == "BitCast":
                raise cannot_honour("a conversion to float32, as a BitCast depends on the width of its types")
            for attribute in part.attribute:
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.FLOAT16:
                    attribute.i = TensorProto.FLOAT


def _parts(message: Any) -> Iterator[Message]:
    yield message
    for field, value in () if isinstance(message, TensorProto) else message.ListFields():
        if field.message_type is not None:
            for item in [value] if isinstance(value, Message) else value:
                yield from _parts(item)


def with_interface(model: ModelProto, types: Mapping[str, int], half: bool) -> ModelProto:
    """Cast these inputs and outputs. With `half`, callers feed and read float16 in place of float32."""
    graph = model.graph
    nodes = list(walk_protos(graph.node))
    taken = {name for node in nodes for name in (*node.input, *node.output)}
    inner: dict[str, str] = {}
    casts: tuple[list[NodeProto], list[NodeProto]] = ([], [])
    for is_output, infos in enumerate((graph.input, graph.output)):
        for info in infos:
            own = info.type.tensor_type.elem_type
            outer = types.get(info.name, own)
            outer = TensorProto.FLOAT16 if half and outer == TensorProto.FLOAT else outer
            if outer == own:
                continue
            info.type.tensor_type.elem_type = outer
            if info.name not in inner:
                name = f"{info.name}_{dtypes.name(own)}"
                while name in taken:
                    name += "_"
                taken.add(inner.setdefault(info.name, name))
                ends = ([name], [info.name]) if is_output else ([info.name], [name])
                casts[is_output].append(helper.make_node("Cast", *ends, to=outer if is_output else own))
    for node in nodes:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for body in [
        graph,
        *(attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")),
    ]:
        ports = [] if body is graph else [*body.input, *body.output]
        for item in (*ports, *body.value_info, *body.initializer):
            item.name = inner.get(item.name, item.name)  # type: ignore[attr-defined]
    graph.node.extend(casts[0] + casts[1])  # Loading sorts them.
    return model
