"""Keep the arrays of many samples in mapped files, which the system pages in and out at will."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any

import numpy as np

_HELD_BYTES = 64 << 20  # One file takes so many, since each mapping holds a descriptor open.
_ALIGNMENT = 64
_SMALL_BYTES = 4096


class Spool:
    """Few samples stay in memory. The files have no names, and go with their last array."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, str], dict[str, Any]] = {}  # A dict may be kept twice.
        self._bytes = 0

    def keep(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the same dict. Sooner or later, its arrays are replaced by equal ones that are read-only."""
        if self._bytes > _HELD_BYTES:
            with suppress(OSError):  # Without room on the disk, there may still be some in memory.
                self._write()
            self._held, self._bytes = {}, 0
        for name, value in values.items():
            is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            if is_plain and value.nbytes > _SMALL_BYTES and not isinstance(value.base, mmap.mmap):
                self._bytes += 0 if (id(values), name) in self._held else value.nbytes
                self._held[id(values), name] = values
        return values

    def _write(self) -> None:
        from tempfile import TemporaryFile

        places = []
        with TemporaryFile(prefix="onnxfold-") as file:
            for (_, name), values in self._held.items():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places.append(file.tell())
                file.write(np.ascontiguousarray(values[name]).data)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for ((_, name), values), place in zip(self._held.items(), places, strict=True):
            values[name] = np.ndarray(values[name].shape, values[name].dtype, mapped, place)
