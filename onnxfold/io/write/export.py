"""Lay out the IR as the bytes of a model file and its weight file, which are then streamed."""

from __future__ import annotations

from typing import Literal

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorProto

from onnxfold.collector import collector_paused
from onnxfold.errors import TooLargeError
from onnxfold.io import wire
from onnxfold.io.markers import Markers
from onnxfold.io.read.file_tensor import (
    FileTensor,
    clear_location,
    is_shape_operand,
    set_location,
    write_payload,
)
from onnxfold.io.write.splicing import Piece, splice
from onnxfold.ir import Model, Tensor, dtypes
from onnxfold.ir.tensor import SMALL_BYTES, ProtoTensor
from onnxfold.ir.to_proto import model_to_proto, write_header, write_inline

WeightsMode = Literal["auto", "inline", "external"]

PAGE_BYTES = 4096
# A page for each small tensor would be mostly padding.
CACHE_LINE_BYTES = 64


def export_proto(model: Model) -> ModelProto:
    """Return the whole model in memory, weights included."""

    def write(tensor: Tensor, into: TensorProto) -> None:
        if isinstance(tensor, FileTensor):
            _copy_header(tensor, into)
            write_payload(tensor.payload, into)
        else:
            write_inline(tensor, into)

    with collector_paused():
        return model_to_proto(model, write)


def _copy_header(tensor: FileTensor, into: TensorProto) -> None:
    into.CopyFrom(tensor.header)
    if tensor.external:
        clear_location(into)


class Layout:
    """What goes into the model file, and what into the weight file named `location`."""

    def __init__(self, model: Model, weights: WeightsMode, location: str) -> None:
        self._location = location
        self._markers: Markers[Tensor] = Markers()
        self._inline: list[tuple[Tensor, TensorProto]] = []  # The large tensors, by where they go.
        self._external: list[TensorProto] = []
        self._offsets: dict[object, int] = {}
        self._data_length = 0
        self.data: list[Piece] = []
        with collector_paused():
            self._proto = model_to_proto(model, self._write)
            if weights == "external" or (weights == "auto" and model.weight_files):
                self._move_out(keep_inline=weights == "auto")
            pieces = self._pieces()
            if pieces is None and weights == "auto":
                self._move_out(keep_inline=False)
                pieces = self._pieces()
        if pieces is None:
            advice = "Leave out --weights inline." if weights == "inline" else "Split the model."
            raise TooLargeError(f"the model file would be over protobuf's limit of 2 GB. {advice}")
        self.model = pieces

    def relocated(self, location: str) -> list[Piece]:
        """Return the model file with its weights under another name."""
        for tensor in self._external:
            tensor.external_data[0].value = location
        return splice(self._proto.SerializeToString(), self._markers)[0]

    def _write(self, tensor: Tensor, into: TensorProto) -> None:
        if isinstance(tensor, FileTensor):
            _copy_header(tensor, into)
        elif not _is_large(tensor):
            return write_inline(tensor, into)
        elif isinstance(tensor, ProtoTensor):
            if not tensor.header.HasField("raw_data"):  # A typed field stays as it is while inline.
                self._inline.append((tensor, into))
                return write_inline(tensor, into)
            write_header(tensor, into)
            if tensor.header.HasField("data_location"):
                into.data_location = tensor.header.data_location
            into.external_data.extend(tensor.header.external_data)
        else:
            write_header(tensor, into)
        into.raw_data = self._markers.add(tensor)
        self._inline.append((tensor, into))
        return None

    def _move_out(self, keep_inline: bool) -> None:
        """Move large tensors to the weight file; with `keep_inline`, not those that the source had inline."""
        staying = []
        for tensor, proto in self._inline:
            was_inline = isinstance(tensor, ProtoTensor) or (
                isinstance(tensor, FileTensor) and not tensor.external
            )
            if (keep_inline and was_inline) or is_shape_operand(tensor):
                staying.append((tensor, proto))
            else:
                set_location(proto, self._location, self._place(tensor), tensor.nbytes)
                self._external.append(proto)
        self._inline = staying

    def _place(self, tensor: Tensor) -> int:
        """Return a tensor's offset in the weight file. Tensors that shared their bytes still do."""
        piece = tensor.payload.span if isinstance(tensor, FileTensor) and tensor.is_raw else tensor
        if piece not in self._offsets:
            padding = -self._data_length % (PAGE_BYTES if tensor.nbytes >= SMALL_BYTES else CACHE_LINE_BYTES)
            self.data += [bytes(padding), piece]
            self._offsets[piece] = self._data_length + padding
            self._data_length += padding + tensor.nbytes
        return self._offsets[piece]

    def _pieces(self) -> list[Piece] | None:
        """Return the model file, or None if it would be too large for protobuf."""
        try:
            skeleton = self._proto.SerializeToString()
        except (EncodeError, ValueError):
            return None
        pieces, length = splice(skeleton, self._markers)
        return pieces if length <= wire.MAX_MESSAGE_BYTES else None


def _is_large(tensor: Tensor) -> bool:
    """Tell whether a tensor is worth streaming, and has a `raw_data` of known length."""
    if (
        tensor.size < wire.LARGE_BYTES // 16
        or tensor.dtype == dtypes.STRING
        or not dtypes.is_known(tensor.dtype)
    ):
        return False
    return tensor.nbytes >= wire.LARGE_BYTES and not (tensor.header and tensor.header.HasField("segment"))
