"""Ranges of the files that a model was loaded from, read by position and never mapped."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from onnxfold.io.stamps import SourceChangedError, stamp_of
from onnxfold.ir.tensor import CHUNK_BYTES
from onnxfold.tuples import NamedTuple

# Below this, a buffered write costs less than a flush and a system call.
_MIN_SYSTEM_COPY = 128 * 1024
# Ctrl-C waits for a system call to return.
_MAX_SYSTEM_COPY = 64 * 1024 * 1024


class SourceFile:
    """A file as it was when first seen. Each read makes sure that it still is.

    No handle stays open: a model may have thousands of weight files, and Windows cannot replace an
    open file.
    """

    __slots__ = ("_identity", "is_hard_linked", "path", "size", "stamp")

    def __init__(self, path: Path) -> None:
        self.path = os.path.realpath(path)
        status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise OSError(errno.EINVAL, f"it is {kind}, not a file")
        with FileIO(self.path) as file:
            self._identity = _identity(file)
        self.size = self._identity[0]
        self.stamp = stamp_of(status)
        self.is_hard_linked = status.st_nlink > 1

    def open(self) -> FileIO:
        try:
            return FileIO(self.path)
        except OSError as error:
            raise self._changed(f"can no longer be read ({error.strerror})") from error

    def check_unchanged(self, file: FileIO) -> None:
        if _identity(file) != self._identity:
            raise self._changed()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self.open() as file:
            try:
                file.seek(offset)
                while buffer and (count := file.readinto(buffer)):
                    buffer = buffer[count:]
            except OSError as error:
                raise self._changed(f"can no longer be read ({error.strerror})") from error
            if buffer:
                raise self._changed()
            self.check_unchanged(file)

    def _changed(self, what: str = "changed while it was being read") -> SourceChangedError:
        return SourceChangedError(f"{self.path}: the file {what}. Run again once nothing else writes to it.")


def _identity(file: FileIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


class FileRange(NamedTuple):
    file: SourceFile
    offset: int
    length: int

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def first(self, count: int) -> FileRange:
        return FileRange(self.file, self.offset, min(count, self.length))

    def after(self, count: int) -> FileRange:
        return FileRange(self.file, self.offset + count, self.length - count)

    def chunks(self) -> Iterator[memoryview]:
        for start in range(0, self.length, CHUNK_BYTES):
            chunk = memoryview(bytearray(min(CHUNK_BYTES, self.length - start)))
            self.file.read_into(chunk, self.offset + start)
            yield chunk

    def copy_to(self, output: BinaryIO) -> None:
        copied = self._system_copy(output) if self.length >= _MIN_SYSTEM_COPY else 0
        output.writelines(self.after(copied).chunks())

    def _system_copy(self, output: BinaryIO) -> int:
        """Let the kernel copy, or share blocks, as far as it will. Returns the bytes done."""
        done = 0
        if sys.platform == "linux" and hasattr(os, "copy_file_range"):
            output.flush()
            start = output.tell()
            with self.file.open() as source:
                while done < self.length:
                    count = min(self.length - done, _MAX_SYSTEM_COPY)
                    try:
                        count = os.copy_file_range(
                            source.fileno(), output.fileno(), count, self.offset + done, start + done
                        )
                    except OSError:  # Unsupported here, or a fault that plain writes will meet too.
                        break
                    if not count:
                        break
                    done += count
                self.file.check_unchanged(source)
            output.seek(start + done)
        return done
