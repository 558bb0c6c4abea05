"""Packed varints, the encoding of `int32_data`, `int64_data` and `uint64_data`, read in chunks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxfold.io.read.source_file import FileRange
from onnxfold.ir import Array

_MAX_BYTES = 10
_CHUNK_BYTES = 256 * 1024  # Decoding takes some tens of bytes for each one read.
_CONTINUES = bytes(byte >> 7 for byte in range(256))


def count_varints(span: FileRange) -> int | None:
    """Return how many numbers the range holds, or None if one is unfinished or too long."""
    count, unfinished = 0, b""
    for chunk in span.chunks():
        flags = unfinished + bytes(chunk).translate(_CONTINUES)
        if b"\1" * _MAX_BYTES in flags:
            return None
        count += len(flags) - int(np.count_nonzero(np.frombuffer(flags, np.uint8)))
        unfinished = flags[flags.rfind(0) + 1 :]
    return None if unfinished else count


def decode_varints(span: FileRange, width: int) -> Iterator[Array]:
    """Yield the low `width` bytes of each number, as unsigned integers. The range must be valid."""
    kind = np.dtype(f"<u{width}")
    while span.length:
        data = np.frombuffer(span.first(_CHUNK_BYTES).read(), np.uint8)
        ends = np.flatnonzero(data < 0x80)
        positions = np.concatenate([[0], ends[:-1] + 1])
        values = np.zeros(len(ends), kind)
        going = np.ones(len(ends), bool)
        for shift in range(0, 8 * width, 7):
            byte = data.take(positions, mode="clip")
            values |= ((byte & 0x7F) * going).astype(kind) << kind.type(shift)
            going &= byte >= 0x80
            if not going.any():
                break
            positions += 1
        yield values
        span = span.after(int(ends[-1]) + 1)
