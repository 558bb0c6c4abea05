"""Refuse names that are not UTF-8, which protobuf reads as `bytes` and then cannot write."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import chain

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto

from onnxfold.errors import ModelError

# Free text only passes through, in whatever encoding the exporter's machine used.
_FREE_TEXT = frozenset({"doc_string", "producer_name", "producer_version", "metadata_props", "denotation"})
_SYNTAX_PROTO3 = b"\x62\x06proto3"  # The field `syntax` of a FileDescriptorProto.


@cache
def _strict_class(name: str) -> type[Message]:
    """Return one of ONNX's messages as proto3, whose parser checks each string at native speed."""
    return message_factory.GetMessageClass(_strict_pool().FindMessageTypeByName(name))


@cache
def _strict_pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(ModelProto.DESCRIPTOR.file.serialized_pb + _SYNTAX_PROTO3)
    return pool


def is_utf8(path: str) -> bool:
    """Tell whether a proto can hold a path. Python gives the bytes that are not UTF-8 as surrogates."""
    return path.encode(errors="ignore").decode() == path


def is_all_utf8(serialized: bytes, message_name: str = ModelProto.DESCRIPTOR.full_name) -> bool:
    """Tell whether a message parses, with every string in it valid."""
    try:
        _strict_class(message_name).FromString(serialized)
    except (DecodeError, UnicodeDecodeError):
        return False
    return True


def check_names(model: ModelProto) -> None:
    """Look at every name, piece by piece so that the weights are not copied."""
    graph = model.graph
    names = [graph.name, model.domain]
    for tensor in graph.initializer:
        names += [tensor.name, *(text for entry in tensor.external_data for text in (entry.key, entry.value))]
    parts: Iterator[Message] = chain(
        graph.node, graph.input, graph.output, graph.value_info, graph.sparse_initializer,
        graph.quantization_annotation, model.functions, model.opset_import, model.training_info,
    )  # fmt: skip
    suspects = (
        part for part in parts if not is_all_utf8(part.SerializeToString(), part.DESCRIPTOR.full_name)
    )
    for name in chain(names, *map(_names_in, suspects)):
        if isinstance(name, bytes):
            raise ModelError(
                f"the name {ascii(name[:80])[1:]} is not UTF-8, which ONNX requires. "
                "The file is damaged, or its exporter must be run with UTF-8 names."
            )


def _names_in(message: Message) -> Iterator[object]:
    for field, value in message.ListFields():
        if field.name in _FREE_TEXT or field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        for item in [value] if isinstance(value, str | bytes | Message) else value:
            yield from _names_in(item) if isinstance(item, Message) else [item]
