"""Refuse names that are not UTF-8, which protobuf reads as `bytes` and then cannot write."""

from __future__ import annotations

from functools import cache

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from onnxfold.errors import ModelError

# Free text only passes through, in whatever encoding the exporter's machine used.
_FREE_TEXT = frozenset({"doc_string", "producer_name", "producer_version", "metadata_props", "denotation"})


@cache
def _strict_pool() -> descriptor_pool.DescriptorPool:
    """Return ONNX's messages as proto3, whose parser checks each string many times as fast as Python can."""
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


@cache
def _strict_class(name: str) -> type[Message]:
    return message_factory.GetMessageClass(_strict_pool().FindMessageTypeByName(name))


def is_utf8(path: str) -> bool:
    """Tell whether a proto can hold a path. Python gives the bytes that are not UTF-8 as surrogates."""
    return path.encode(errors="ignore").decode() == path


def is_all_utf8(serialized: bytes, kind: type[Message]) -> bool:
    """Tell whether a message parses, with every string in it valid."""
    try:
        _strict_class(kind.DESCRIPTOR.full_name).FromString(serialized)
    except (DecodeError, UnicodeDecodeError):
        return False
    return True


def check_names(message: Message) -> None:
    for field in message.DESCRIPTOR.fields:
        if field.name in _FREE_TEXT or field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        value = getattr(message, field.name)
        for item in [value] if isinstance(value, str | bytes | Message) else value:
            if isinstance(item, bytes):
                raise ModelError(
                    f"the name {ascii(item[:80])[1:]} is not UTF-8, which ONNX requires. "
                    "The file is damaged, or its exporter must be run with UTF-8 names."
                )
            if isinstance(item, Message) and not _is_plainly_valid(item):
                check_names(item)


def _is_plainly_valid(message: Message) -> bool:
    has_weights = isinstance(message, GraphProto | TensorProto)  # Serializing would copy them.
    return not has_weights and is_all_utf8(message.SerializeToString(), type(message))
