"""Turn the tensor protos of a parsed model into tensors, making sure that each is what it claims."""

from __future__ import annotations

import math
from functools import cache

from onnx import ModelProto, TensorProto, helper

from onnxfold.errors import ModelError
from onnxfold.io.markers import Markers
from onnxfold.io.read.file_tensor import VARINT_FIELDS, FileTensor, clear_location, write_payload
from onnxfold.io.read.lifting import RAW_DATA, Payload
from onnxfold.io.read.limits import MAX_RANK
from onnxfold.io.read.tensor_search import Place, find_tensors
from onnxfold.io.read.weight_files import WeightFiles
from onnxfold.io.varints import count_varints
from onnxfold.io.wire import LARGE_BYTES
from onnxfold.ir import Tensor, dtypes
from onnxfold.ir.tensor import ProtoTensor

_EXTERNAL = TensorProto.EXTERNAL
_MAX_ELEMENTS = 2**59  # numpy refuses larger shapes even where one dim is 0.


class TensorReader:
    def __init__(self, markers: Markers[Payload], weights: WeightFiles) -> None:
        self._markers = markers
        self._weights = weights

    def read(self, proto: TensorProto) -> Tensor:
        """Return the tensor. A payload that cannot stay in its file is put into the proto."""
        if dims := proto.dims[:]:
            _check_dims(proto, dims)
        if proto.data_location == _EXTERNAL:
            return self._external(proto)
        raw = proto.raw_data
        payload = self._markers.get(raw)
        if payload is not None:
            return self._lifted(proto, payload)
        tensor = ProtoTensor(proto)
        if raw and len(raw) == tensor.size * _item_bytes(tensor.dtype):  # Nearly always, so tried first.
            return tensor
        if _is_sized(proto):
            if tensor.dtype != dtypes.STRING and (raw or proto.HasField("raw_data")):
                _expect(proto, len(raw), tensor.nbytes, "bytes")
            else:
                found = len(getattr(proto, _typed_field(tensor.dtype)))
                _expect(proto, found, _entry_count(tensor.dtype, tensor.size), "values")
        return tensor

    def load_passed_on(self, model: ModelProto) -> None:
        """Check the tensors that the IR only passes on, and bring in those that are external."""
        for proto, place in find_tensors(model):
            if place is Place.PASSED_ON and isinstance(tensor := self.read(proto), FileTensor):
                inline(tensor)

    def _external(self, proto: TensorProto) -> Tensor:
        size = math.prod(proto.dims)
        if proto.data_type == dtypes.STRING:
            raise _invalid(proto, "holds strings, which cannot be external data")
        nbytes = dtypes.byte_count(proto.data_type, size) if _is_sized(proto) else None
        span = self._weights.range_of(proto, nbytes)
        if nbytes is not None:
            _expect(proto, span.length, nbytes, "bytes")
        tensor = FileTensor(proto, Payload(RAW_DATA, span), external=True)
        if span.length >= LARGE_BYTES:
            return tensor
        inline(tensor)
        return ProtoTensor(proto)

    def _lifted(self, proto: TensorProto, payload: Payload) -> Tensor:
        tensor = FileTensor(proto, payload, external=False)
        length = payload.span.length
        if payload.field == RAW_DATA and tensor.dtype != dtypes.STRING:
            if _is_sized(proto):
                _expect(proto, length, dtypes.byte_count(tensor.dtype, tensor.size), "bytes")
            return tensor
        count = count_varints(payload.span) if payload.field in VARINT_FIELDS else 0
        if count is None:
            raise _invalid(proto, "holds a number that is cut short or too long")
        if not _is_sized(proto) or not _can_stream(tensor.dtype, payload.field):
            inline(tensor)
            return self.read(proto)
        if tensor.is_raw:
            count = length // (4 if payload.field == TensorProto.FLOAT_DATA_FIELD_NUMBER else 8)
        _expect(proto, count, _entry_count(tensor.dtype, tensor.size), "values")
        return tensor


def inline(tensor: FileTensor) -> None:
    """Put a tensor's payload into its own proto."""
    write_payload(tensor.payload, tensor.header)
    if tensor.external:
        clear_location(tensor.header)


def _is_sized(proto: TensorProto) -> bool:
    return dtypes.is_known(proto.data_type) and not proto.HasField("segment")


@cache
def _item_bytes(dtype: int) -> int:
    """Return the whole bytes that an element takes in `raw_data`, or 0."""
    return dtypes.bits(dtype) // 8 if dtypes.is_known(dtype) and dtype != dtypes.STRING else 0


@cache
def _typed_field(dtype: int) -> str:
    return str(helper.tensor_dtype_to_field(dtype))


def _can_stream(dtype: int, field: int) -> bool:
    """Tell whether a typed field is the right one, with entries that are whole bytes of `raw_data`."""
    expected = TensorProto.DESCRIPTOR.fields_by_name[_typed_field(dtype)].number
    return field == expected and dtypes.bits(dtype) != 6


def _entry_count(dtype: int, size: int) -> int:
    if dtype in (TensorProto.COMPLEX64, TensorProto.COMPLEX128):
        return 2 * size
    return dtypes.byte_count(dtype, size) if dtypes.bits(dtype) in (2, 4) else size


def _check_dims(proto: TensorProto, dims: list[int]) -> None:
    if len(dims) > MAX_RANK:
        raise _invalid(proto, f"has {len(dims)} dims, over the limit of {MAX_RANK}")
    least = min(dims)
    if least < 0 or (least == 0 and math.prod(filter(None, dims)) >= _MAX_ELEMENTS):
        raise _invalid(proto, f"has the impossible dims {dims}")


def _expect(proto: TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        kind = f"{dtypes.name(proto.data_type)}{proto.dims[:]}"
        raise _invalid(
            proto, f"has a size that disagrees with its dims: {found:,} {unit} where {kind} needs {needed:,}"
        )


def _invalid(proto: TensorProto, problem: str) -> ModelError:
    subject = f"the tensor {proto.name!r}" if proto.name else "a tensor in a node's attribute"
    return ModelError(f"{subject} {problem}. Export the model again.")
