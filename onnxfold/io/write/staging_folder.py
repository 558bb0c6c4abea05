"""The hidden folder in which an output is written, and what a killed run leaves of one."""

from __future__ import annotations

import os
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from zlib import crc32

from onnxfold.io.write.locks import try_lock

PREFIX = ".onnxfold-"
# Present from just before the output may point into the folder.
_IN_USE = ".in-use"


class StagingFolder:
    """One of the numbered folders that belong to an output. Its owner holds a lock on it while alive."""

    def __init__(self, output: Path) -> None:
        self._parent = output.parent
        self._stem = f"{PREFIX}{crc32(os.fsencode(output.name)):08x}"
        # Spellings that some disks take for one name share a lock.
        folded = unicodedata.normalize("NFC", output.name).casefold()
        self.turn = output.parent / f"{PREFIX}{crc32(os.fsencode(folded)):08x}.lock"
        self._made_parents: list[Path] = []
        self._lock: int | None = None
        self._earlier: list[Path] = []
        self.path: Path | None = None

    def create(self) -> Path:
        """Take the first folder that is free, emptying one that a killed run left."""
        self._made_parents = list(takewhile(lambda f: not f.exists(), [self._parent, *self._parent.parents]))
        for number in count():
            folder = self._parent / f"{self._stem}-{number}"
            if self._take(folder):
                break
            self._earlier.append(folder)
        return folder

    def _take(self, folder: Path) -> bool:
        self._parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.mkdir(parents=True)  # A run that fails removes the parents that it made.
            is_new = True
        except FileExistsError:
            is_new = False
        try:
            self._lock = try_lock(folder)
        except OSError:  # Without locks, an abandoned folder looks like one at work.
            self.path = folder if is_new else None
            return is_new
        if self._lock is None or not (is_new or _is_reusable(folder)):
            self.unlock()
            return False
        self.path = folder
        _empty(folder)
        return True

    def mark_in_use(self) -> None:
        assert self.path is not None
        (self.path / _IN_USE).touch()

    def remove_earlier(self, is_needed: Callable[[Path], bool]) -> None:
        """Once the output is replaced, remove what it pointed into, unless a model still needs that."""
        for folder in self._earlier:
            with suppress(OSError):
                if (lock := try_lock(folder)) is not None:
                    try:
                        if not is_needed(folder):
                            _remove(folder)
                    finally:
                        os.close(lock)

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


def _is_reusable(folder: Path) -> bool:
    is_ours = sys.platform != "win32" and folder.stat().st_uid == os.geteuid()
    return is_ours and not (folder / _IN_USE).exists()


def _empty(folder: Path) -> None:
    for name in os.listdir(folder):
        with suppress(OSError):
            os.unlink(folder / name)


def _remove(folder: Path) -> None:
    with suppress(OSError):
        _empty(folder)
        folder.rmdir()
