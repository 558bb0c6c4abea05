"""The changes of precision that the peers' callers count on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.message import Message
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, numpy_helper

from onnxfold.compat.keywords import cannot_honour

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
