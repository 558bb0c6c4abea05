"""Read a model file without its large payloads, walking just far enough to find them.

Whatever is out of the ordinary is left as it is, for protobuf to read or refuse.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from io import BufferedReader
from typing import BinaryIO

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnxfold.errors import ModelError
from onnxfold.io import wire
from onnxfold.io.markers import Markers
from onnxfold.io.read.limits import MAX_NESTING, TOO_DEEP
from onnxfold.io.read.source_file import FileRange, SourceFile
from onnxfold.io.wire import BYTES, LARGE_BYTES, Field
from onnxfold.tuples import NamedTuple

RAW_DATA: int = TensorProto.RAW_DATA_FIELD_NUMBER
# The bytes of one entry in each packed field; varints have any length.
_ENTRY_BYTES = {
    RAW_DATA: 1,
    TensorProto.FLOAT_DATA_FIELD_NUMBER: 4,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: 8,
    TensorProto.INT32_DATA_FIELD_NUMBER: 1,
    TensorProto.INT64_DATA_FIELD_NUMBER: 1,
    TensorProto.UINT64_DATA_FIELD_NUMBER: 1,
}
_WINDOW_BYTES = 8 * 1024
# Tensors and attributes with more fields than this hold strings or unpacked lists.
_MAX_FIELDS = 128
_LISTS = {
    AttributeProto.FLOATS_FIELD_NUMBER, AttributeProto.INTS_FIELD_NUMBER, AttributeProto.STRINGS_FIELD_NUMBER
}  # fmt: skip

_Lifter = Callable[[Field, int], bytes | None]


class Payload(NamedTuple):
    """The contents of a tensor, as encoded in the field of `TensorProto` with this number."""

    field: int
    span: FileRange


def lift_payloads(source: SourceFile, markers: Markers[Payload]) -> bytes:
    """Return the file with a marker in place of each large initializer's or tensor attribute's payload."""
    with source.open() as raw, BufferedReader(raw) as file:
        try:
            return _Walk(source, file, markers).model()
        finally:
            source.check_unchanged(raw)


class _Walk:
    """Each step takes a field and its depth in subgraphs, and returns its new body, or None to keep it."""

    def __init__(self, source: SourceFile, file: BinaryIO, markers: Markers[Payload]) -> None:
        self._source, self._file, self._markers = source, file, markers
        self._window, self._base = b"", 0
        self._kept_bytes = 0

    def model(self) -> bytes:
        whole = Field(0, BYTES, 0, 0, self._source.size)
        steps = {ModelProto.GRAPH_FIELD_NUMBER: self._graph}
        return self._descend(whole, self._large_fields(whole), steps, 0) or self._read(0, whole.end)

    def _graph(self, graph: Field, depth: int) -> bytes | None:
        if depth > MAX_NESTING:
            raise ModelError(TOO_DEEP)
        steps = {GraphProto.NODE_FIELD_NUMBER: self._node, GraphProto.INITIALIZER_FIELD_NUMBER: self._tensor}
        return self._descend(graph, self._large_fields(graph), steps, depth)

    def _node(self, node: Field, depth: int) -> bytes | None:
        steps = {NodeProto.ATTRIBUTE_FIELD_NUMBER: self._attribute}
        return self._descend(node, self._large_fields(node), steps, depth)

    def _attribute(self, attribute: Field, depth: int) -> bytes | None:
        fields = self._few_fields(attribute, _LISTS)
        numbers = [field.number for field in fields]
        types = [field for field in fields if field.number == AttributeProto.TYPE_FIELD_NUMBER]
        if len(types) != 1 or types[0].kind != wire.VARINT or types[0].end - types[0].body != 1:
            return None
        steps: dict[int, _Lifter]
        match self._read(types[0].body, types[0].end)[0]:
            # Protobuf would merge a tensor that is given twice.
            case AttributeProto.TENSOR if numbers.count(AttributeProto.T_FIELD_NUMBER) == 1:
                steps = {AttributeProto.T_FIELD_NUMBER: self._tensor}
            case AttributeProto.GRAPH:
                steps = {AttributeProto.G_FIELD_NUMBER: self._graph}
            case AttributeProto.GRAPHS:
                steps = {AttributeProto.GRAPHS_FIELD_NUMBER: self._graph}
            case _:
                return None
        return self._descend(attribute, fields, steps, depth + 1)

    def _tensor(self, tensor: Field, depth: int) -> bytes | None:
        payloads = [field for field in self._few_fields(tensor) if field.number in _ENTRY_BYTES]
        if len(payloads) != 1:
            return None
        number, kind, start, body, end = payloads[0]
        if kind != BYTES or end - body < LARGE_BYTES or (end - body) % _ENTRY_BYTES[number]:
            return None
        marker = self._markers.add(Payload(number, FileRange(self._source, body, end - body)))
        before, after = self._read(tensor.body, start), self._read(end, tensor.end)
        return before + wire.field_header(RAW_DATA, len(marker)) + marker + after

    def _descend(
        self, message: Field, fields: Iterable[Field], steps: Mapping[int, _Lifter], depth: int
    ) -> bytes | None:
        pieces: list[bytes] = []
        kept = message.body
        for field in fields:
            if field.kind != BYTES or field.end - field.body < LARGE_BYTES or field.number not in steps:
                continue
            if inner := steps[field.number](field, depth):
                pieces += self._read(kept, field.start), wire.field_header(field.number, len(inner)), inner
                kept = field.end
        return b"".join([*pieces, self._read(kept, message.end)]) if pieces else None

    def _large_fields(self, message: Field) -> Iterator[Field]:
        """Yield every large field, and some small ones, up to the first that is unusual."""
        position = message.body
        while position < message.end:
            try:
                field = self._field(position, message)
            except wire.UnusualEncodingError:
                return
            yield field
            position = field.end
            if position >= (base := self._base):
                stop = min(message.end - base, len(self._window))
                position = base + wire.skip_small_fields(self._window, position - base, stop)

    def _few_fields(self, message: Field, unwanted: Container[int] = ()) -> list[Field]:
        """Return all the fields, or none if they are many, unusual or unwanted."""
        fields: list[Field] = []
        position = message.body
        try:
            while position < message.end:
                if len(fields) == _MAX_FIELDS or (field := self._field(position, message)).number in unwanted:
                    return []
                fields.append(field)
                position = field.end
        except wire.UnusualEncodingError:
            return []
        return fields

    def _field(self, position: int, message: Field) -> Field:
        if not 0 <= position - self._base <= len(self._window) - wire.MAX_FIELD_HEADER:
            self._file.seek(position)
            self._window, self._base = self._file.read(_WINDOW_BYTES), position
        field = wire.read_field(self._window, position, self._base)
        if field.end <= message.end:
            return field
        if message.number:
            raise wire.WireError(f"the field at byte {position:,} runs past the end of its message")
        raise wire.TruncatedError(f"it has {message.end:,} bytes of at least {field.end:,}")

    def _read(self, start: int, end: int) -> bytes:
        self._kept_bytes += end - start
        if self._kept_bytes > wire.MAX_MESSAGE_BYTES:
            raise ModelError("it is over protobuf's limit of 2 GB. Export it with external data.")
        if start == end or (start >= self._base and end <= self._base + len(self._window)):
            return self._window[start - self._base : end - self._base]
        self._file.seek(start)
        return self._file.read(end - start)
