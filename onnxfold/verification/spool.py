"""Keep the arrays of many samples in mapped files, which the system pages in and out at will."""

from __future__ import annotations

import mmap
import weakref
from contextlib import ExitStack, suppress
from typing import IO, Any

import numpy as np

from onnxfold.ir import Array

_HELD_BYTES = 32 << 20
_ALIGNMENT = 64
_SMALL_BYTES = 4096


class Spool:
    """The first arrays stay in memory. The files have no names, and go with their last array."""

    def __init__(self) -> None:
        self._bytes = 0
        self._open: tuple[IO[bytes], mmap.mmap] | None = None

    def keep(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return equal values, whose arrays may be read-only."""
        return {name: self._kept(value) for name, value in values.items()}

    def _kept(self, value: Any) -> Any:
        is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if is_plain and value.nbytes > _SMALL_BYTES and not isinstance(value.base, mmap.mmap):
            is_late, self._bytes = self._bytes > _HELD_BYTES, self._bytes + value.nbytes
            with suppress(OSError):  # Without room on the disk, there may still be some in memory.
                return self._written(value) if is_late else value
        return value

    def _written(self, array: Array) -> Array:
        if self._open is None or self._open[0].tell() + array.nbytes > len(self._open[1]):
            self._open = _mapped_file(self._bytes)  # They double in size, since each holds descriptors.
        file, mapped = self._open
        place = file.tell()
        file.write(np.ascontiguousarray(array).view(np.uint8).data)
        file.flush()
        file.seek(-array.nbytes % _ALIGNMENT, 1)
        return np.ndarray(array.shape, array.dtype, mapped, place)


def _mapped_file(size: int) -> tuple[IO[bytes], mmap.mmap]:
    from tempfile import TemporaryFile

    with ExitStack() as stack:
        file = stack.enter_context(TemporaryFile(prefix="onnxfold-"))
        file.truncate(size)
        mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        weakref.finalize(mapped, stack.pop_all().close)
    return file, mapped
