"""Attribute values to and from their protos. Lists are tuples, and text is `str`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TypeProto

from onnxfold.ir.tensor import ProtoTensor


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def encode_text(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


_DECODERS: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.FLOAT: lambda proto: proto.f,
    AttributeProto.INT: lambda proto: proto.i,
    AttributeProto.STRING: lambda proto: _text(proto.s),
    AttributeProto.TENSOR: lambda proto: ProtoTensor(proto.t),
    AttributeProto.FLOATS: lambda proto: tuple(proto.floats[:]),
    AttributeProto.INTS: lambda proto: tuple(proto.ints[:]),
    AttributeProto.STRINGS: lambda proto: tuple(map(cache(_text), proto.strings)),  # Trees repeat a few.
    AttributeProto.TYPE_PROTO: lambda proto: proto.tp,
}


def decode_attribute(proto: AttributeProto) -> Any:
    """Return the value; an attribute of a kind that no rule reads stays a proto."""
    decoder = _DECODERS.get(proto.type)
    return decoder(proto) if decoder else proto


def normalize_attribute(value: Any) -> Any:
    """Return a value as decoding would give it back, so that new and loaded nodes compare equal."""
    if isinstance(value, np.ndarray | np.generic):
        if value.ndim == 1 and (value.dtype.kind == "i" or value.dtype == np.float32):
            return tuple(value.tolist())  # A forest has millions.
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(normalize_attribute, value))
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    return int(value) if isinstance(value, bool) else value


_SCALAR_KINDS = {int: AttributeProto.INT, float: AttributeProto.FLOAT, str: AttributeProto.STRING}
_LIST_KINDS = {int: AttributeProto.INTS, float: AttributeProto.FLOATS, str: AttributeProto.STRINGS}


def encode_attribute(proto: AttributeProto, value: Any, kind: int | None) -> None:
    """Store a value that is neither tensor nor graph. Without a kind, its Python type decides."""
    if isinstance(value, AttributeProto):
        name = proto.name
        proto.CopyFrom(value)
        proto.name = name
        return
    if isinstance(value, TypeProto):
        proto.type = AttributeProto.TYPE_PROTO
        proto.tp.CopyFrom(value)
        return
    if isinstance(value, SparseTensorProto):
        proto.type = AttributeProto.SPARSE_TENSOR
        proto.sparse_tensor.CopyFrom(value)
        return
    if kind is None and isinstance(value, tuple):
        kind = _LIST_KINDS[type(value[0]) if value else int]
    proto.type = kind or _SCALAR_KINDS[type(value)]  # type: ignore[assignment]
    match proto.type:
        case AttributeProto.INT:
            proto.i = value
        case AttributeProto.FLOAT:
            proto.f = value
        case AttributeProto.STRING:
            proto.s = encode_text(value)
        case AttributeProto.INTS:
            proto.ints.extend(value)
        case AttributeProto.FLOATS:
            proto.floats.extend(value)
        case _:
            proto.strings.extend(map(encode_text, value))
