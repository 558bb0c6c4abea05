"""The hidden folder in which an output is written, and what a killed run leaves of one."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from zlib import crc32

# Present from just before the output may point into the folder.
_IN_USE = ".in-use"


class StagingFolder:
    """One of the numbered folders that belong to an output. Its owner holds a lock on it while alive."""

    def __init__(self, output: Path) -> None:
        self._parent = output.parent
        self._stem = f".onnxfold-{crc32(os.fsencode(output.name)):08x}"
        self._made_parents: list[Path] = []
        self._lock: int | None = None
        self._earlier: list[Path] = []
        self.path: Path | None = None

    def create(self) -> Path:
        self._made_parents = list(takewhile(lambda f: not f.exists(), [self._parent, *self._parent.parents]))
        for number in count():
            folder = self._parent / f"{self._stem}-{number}"
            _remove_if_abandoned(folder, even_in_use=False)
            self._parent.mkdir(parents=True, exist_ok=True)
            try:
                folder.mkdir()
            except FileExistsError:
                self._earlier.append(folder)
            else:
                break
        self.path = folder
        self._lock = _try_lock(folder)
        return folder

    def mark_in_use(self) -> None:
        assert self.path is not None
        (self.path / _IN_USE).touch()

    def remove_earlier(self, needed: list[Path]) -> None:
        """Once the output is replaced, remove what it pointed into, unless it holds a needed file."""
        for folder in self._earlier:
            if not any(file.parent.name == folder.name for file in needed):
                _remove_if_abandoned(folder, even_in_use=True)

    def remove(self) -> None:
        """Remove the folder, and the parents that were made for it if they are empty."""
        if self.path is not None:
            _remove(self.path)
            self.path = None
        for parent in self._made_parents:
            with suppress(OSError):
                parent.rmdir()

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _remove(folder: Path) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            with suppress(OSError):
                os.unlink(folder / name)
        folder.rmdir()


def _try_lock(folder: Path) -> int | None:
    """Return a descriptor that holds the folder's lock, or None if it is taken or there are no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.lstat(folder)):
                return descriptor
        os.close(descriptor)
    return None


def _remove_if_abandoned(folder: Path, even_in_use: bool) -> None:
    with suppress(OSError):
        # An owner takes the lock before it writes, so an empty folder may be about to be locked.
        if os.listdir(folder) and (lock := _try_lock(folder)) is not None:
            try:
                if even_in_use or not (folder / _IN_USE).exists():
                    _remove(folder)
            finally:
                os.close(lock)
