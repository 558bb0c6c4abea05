"""A tensor whose contents stay in the file that it was loaded from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from onnxfold.io.read.lifting import Payload
from onnxfold.io.varints import decode_varints
from onnxfold.io.wire import field_header
from onnxfold.ir import Array, Tensor, derive, dtypes
from onnxfold.ir.tensor import HEAD_BYTES, from_raw

VARINT_FIELDS = frozenset(
    {
        TensorProto.INT32_DATA_FIELD_NUMBER,
        TensorProto.INT64_DATA_FIELD_NUMBER,
        TensorProto.UINT64_DATA_FIELD_NUMBER,
    }
)


class FileTensor(Tensor):
    """`external` tells a range of a weight file from one of the model file itself."""

    __slots__ = ("external", "payload")
    header: TensorProto

    def __init__(self, header: TensorProto, payload: Payload, external: bool) -> None:
        super().__init__(header.data_type, header.dims[:], header)
        self.payload = payload
        self.external = external

    @property
    def is_raw(self) -> bool:
        """Whether the file holds the bytes of `raw_data`, as `float_data` and `double_data` do too."""
        return self.payload.field not in VARINT_FIELDS

    @property
    def nbytes(self) -> int:
        # The length also serves element types that are newer than the installed onnx.
        return self.payload.span.length if self.is_raw else super().nbytes

    def _read(self) -> Array:
        raw = np.empty(self.nbytes, np.uint8)
        if self.is_raw:
            self.payload.span.file.read_into(raw.data, self.payload.span.offset)
        else:
            start = 0
            for chunk in self.chunks():
                raw.data[start : start + len(chunk)] = chunk
                start += len(chunk)
        return from_raw(raw.data.toreadonly(), self.dtype, self.shape)

    def chunks(self) -> Iterator[bytes | memoryview]:
        if self.is_raw:
            return self.payload.span.chunks()
        return (part.view(np.uint8).data for part in decode_varints(self.payload.span, self._entry_bytes))

    def stretch(self, start: int, shape: Sequence[int]) -> Tensor | None:
        if not self.is_raw or dtypes.is_packed(self.dtype):
            return None
        skipped, length = (dtypes.byte_count(self.dtype, count) for count in (start, math.prod(shape)))
        span, dtype = self.payload.span.after(skipped).first(length), self.dtype
        return derive(dtype, shape, lambda: from_raw(span.read(), dtype, shape))

    def head(self) -> bytes:
        return self.payload.span.first(HEAD_BYTES).read() if self.is_raw else super().head()

    @property
    def _entry_bytes(self) -> int:
        return max(dtypes.bits(self.dtype) // 8, 1)


def write_payload(payload: Payload, into: TensorProto) -> None:
    """Put a payload into a proto, in the field that it came from, in place of a marker or a location."""
    if payload.field == TensorProto.RAW_DATA_FIELD_NUMBER:
        into.raw_data = payload.span.read()
    else:
        into.ClearField("raw_data")
        header = field_header(payload.field, payload.span.length)
        into.MergeFromString(b"".join([header, *payload.span.chunks()]))


def set_location(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Replace a tensor's payload, wherever it is, with a range of an external file."""
    for name in ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"):
        tensor.ClearField(name)
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", str(offset)), ("length", str(length))):
        tensor.external_data.add(key=key, value=value)


def clear_location(tensor: TensorProto) -> None:
    """Mark an external tensor as inline, in the way that `onnx.load` does."""
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def is_shape_operand(tensor: Tensor) -> bool:
    """Tell whether a runtime may need the contents to infer shapes, which it cannot from external data."""
    return tensor.dtype in (dtypes.INT64, dtypes.INT32) and len(tensor.shape) <= 1 and tensor.size <= 8192
