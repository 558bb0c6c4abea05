"""The little of protobuf's wire format that finding and moving payloads takes."""

from __future__ import annotations

from functools import lru_cache

from onnxfold.tuples import NamedTuple

# Payloads from this size up stay in their file. A smaller one costs less than its place in the IR.
LARGE_BYTES = 1024
# The largest message that protobuf, and so every ONNX runtime, will parse.
MAX_MESSAGE_BYTES = 2**31 - 1
MAX_FIELD_HEADER = 15

VARINT, FIXED64, BYTES, GROUP, FIXED32 = 0, 1, 2, 3, 5


class WireError(Exception):
    """The bytes are not a protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of its message."""


class UnusualEncodingError(Exception):
    """Groups or padded numbers, on which protobuf itself must decide."""


class Field(NamedTuple):
    """Where a field lies: its tag is at `start`, and its value runs from `body` to `end`."""

    number: int
    kind: int
    start: int
    body: int
    end: int


def read_field(data: bytes, start: int, base: int = 0) -> Field:
    """Read the header of the field at `start`. `data` begins at position `base`."""
    try:
        tag, body = _varint(data, start - base, 5)
        kind = tag & 7
        if tag < 8 or kind not in (VARINT, FIXED64, BYTES, GROUP, FIXED32):
            raise WireError(f"an invalid field at byte {start:,}")
        if kind == BYTES:
            length, body = _varint(data, body, 5)
            end = body + length
        elif kind == VARINT:
            end = _varint(data, body, 10)[1]
        elif kind == GROUP:
            raise UnusualEncodingError
        else:
            end = body + (8 if kind == FIXED64 else 4)
    except IndexError:
        raise TruncatedError(f"a field at byte {start:,} is cut short") from None
    return Field(tag >> 3, kind, start, base + body, base + end)


def _varint(data: bytes, position: int, max_bytes: int) -> tuple[int, int]:
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for index in range(1, max_bytes):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise UnusualEncodingError


def skip_small_fields(data: bytes, position: int, stop: int) -> int:
    """Step over messages and strings under `LARGE_BYTES` that end by `stop`: most of any graph."""
    while position + 3 <= stop and data[position] & 0x87 == BYTES:
        low = data[position + 1]
        if low < 0x80:
            end = position + 2 + low
        elif (high := data[position + 2]) < LARGE_BYTES >> 7:
            end = position + 3 + (low & 0x7F) + (high << 7)
        else:
            break
        if end > stop:
            break
        position = end
    return position


@lru_cache(1024)
def field_header(number: int, length: int) -> bytes:
    """Return the tag and length that go before a message, string or packed list."""
    return encode_varint(number << 3 | BYTES) + encode_varint(length)


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
