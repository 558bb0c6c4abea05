"""Put payloads in the place of the markers in a serialized model, without holding them in memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from onnxfold.io import wire
from onnxfold.io.markers import MARKER_BYTES, Markers
from onnxfold.io.read.file_tensor import FileTensor
from onnxfold.io.read.lifting import RAW_DATA
from onnxfold.io.read.source_file import FileRange
from onnxfold.ir import Tensor

# Bytes at hand, bytes in a file, or a tensor that stands for its `raw_data`.
Piece = bytes | memoryview | FileRange | Tensor


def write_pieces(pieces: list[Piece], output: BinaryIO) -> None:
    for piece in pieces:
        if isinstance(piece, (bytes, memoryview)):
            output.write(piece)
        elif isinstance(piece, FileRange):
            piece.copy_to(output)
        else:
            output.writelines(piece.chunks())


def splice(skeleton: bytes, markers: Markers[Tensor]) -> tuple[list[Piece], int]:
    """Return the pieces of the whole message, as protobuf would have written it, and their length."""
    return _Splice(skeleton, markers).message(0, len(skeleton))


class _Splice:
    def __init__(self, skeleton: bytes, markers: Markers[Tensor]) -> None:
        self._data, self._view, self._markers = skeleton, memoryview(skeleton), markers
        self._next = self._find_marker(0)

    def _find_marker(self, start: int) -> int:
        position = self._data.find(self._markers.prefix, start)
        return len(self._data) if position < 0 else position

    def message(self, start: int, end: int) -> tuple[list[Piece], int]:
        """Return the pieces of the message between two positions, and their length."""
        pieces: list[Piece] = []
        length = end - start
        kept = position = start
        while self._next < end:
            field = wire.read_field(self._data, wire.skip_small_fields(self._data, position, self._next))
            position = field.end
            if field.body == self._next:
                return self._tensor(start, end, field)
            if field.end > self._next:
                inner, inner_length = self.message(field.body, field.end)
                header = wire.field_header(field.number, inner_length)
                pieces += [self._view[kept : field.start], header, *inner]
                length += len(header) + inner_length - (field.end - field.start)
                kept = field.end
        return [*pieces, self._view[kept:end]], length

    def _tensor(self, start: int, end: int, marker: wire.Field) -> tuple[list[Piece], int]:
        tensor = self._markers.get(self._data[marker.body : marker.body + MARKER_BYTES])
        assert tensor is not None
        self._next = self._find_marker(marker.end)
        number, payload = tensor.payload if isinstance(tensor, FileTensor) else (RAW_DATA, tensor)
        length = payload.length if isinstance(payload, FileRange) else tensor.nbytes
        header = wire.field_header(number, length)
        view = self._view
        if number == RAW_DATA:
            pieces: list[Piece] = [view[start : marker.start], header, payload, view[marker.end : end]]
        else:  # Fields go in the order of their numbers, which gives an unchanged tensor its old bytes.
            rest = self._data[start : marker.start] + self._data[marker.end : end]
            split = next(_starts_after(rest, number), len(rest))
            pieces = [rest[:split], header, payload, rest[split:]]
        return pieces, end - start - (marker.end - marker.start) + len(header) + length


def _starts_after(message: bytes, number: int) -> Iterator[int]:
    position = 0
    while position < len(message):
        try:
            field = wire.read_field(message, position)
        except wire.UnusualEncodingError:  # An unknown field, and those come last.
            yield position
            return
        if field.number > number:
            yield position
        position = field.end
