"""The IR version that goes with an opset. A runtime refuses a newer one than it knows, whatever the opset."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TypeProto, helper

from onnxfold.ir import Model, Tensor, dtypes

# Before this, every initializer is an input, which would change the interface.
_OLDEST = 4
_TYPES_SINCE = {"float8e8m0": 12, "float8": 9, "int4": 10, "float4": 11, "int2": 13, "float6": 14}
_CONTAINERS_SINCE = {"sequence_type": 6, "map_type": 6, "optional_type": 8, "sparse_tensor_type": 8}


def ir_version_of(opset: int, domain: str = "") -> int:
    """Return the IR version of the first ONNX release with this opset; 0 for a domain that is not ONNX's."""
    known = helper.OP_SET_ID_VERSION_MAP.items()
    versions = (ir for (name, first), ir in known if name == (domain or "ai.onnx") and first >= opset)
    return min(versions, default=0)


def lowest_ir_version(model: Model) -> int:
    """Return the oldest IR version that has all that the model uses."""
    return max(_OLDEST, *_needs(model))


def _needs(model: Model) -> Iterator[int]:
    nodes = model.graph.all_nodes()
    used = {"", *(node.operator.domain for node in nodes)}
    yield from (ir_version_of(opset, domain) for domain, opset in model.opsets.items() if domain in used)
    if model.functions or model.proto.training_info or model.proto.configuration:
        yield model.ir_version  # These are passed on unread.
    for node in nodes:
        yield from (
            _element_need(item.dtype) for item in node.attributes.values() if isinstance(item, Tensor)
        )
    for graph in model.graph.graphs():
        yield from (_type_need(info.type) for info in graph.output_infos if info is not None)
        for value in graph.values():
            yield _element_need(value.dtype) if value.container is None else _type_need(value.container)
            if value.stored is not None and not isinstance(value.stored, Tensor):
                yield 6  # A sparse initializer.


def _element_need(dtype: int) -> int:
    name = dtypes.name(dtype).removeprefix("u")
    return next((since for family, since in _TYPES_SINCE.items() if name.startswith(family)), 0)


def _type_need(proto: TypeProto) -> int:
    kind = proto.WhichOneof("value") or ""
    inner = getattr(getattr(proto, kind, None), "value_type" if kind == "map_type" else "elem_type", 0)
    return max(
        _CONTAINERS_SINCE.get(kind, 0), _element_need(inner) if isinstance(inner, int) else _type_need(inner)
    )
