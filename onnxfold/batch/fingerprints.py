"""Tell whether a file's content has changed, if possible without reading it."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import time
from pathlib import Path

from onnxfold.tuples import NamedTuple

_CHUNK_BYTES = 1 << 20
_TICK_SECONDS = 0.02  # Longer than a step of the clock that a kernel stamps files with.


class Fingerprint(NamedTuple):
    """While the `stamp` stays, so does the content. It is empty where the system cannot promise that."""

    size: int
    digest: str
    stamp: str


def take_fingerprint(path: Path) -> Fingerprint:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{path} is not a plain file")
    if abs(time.time() - status.st_ctime) < _TICK_SECONDS:
        time.sleep(_TICK_SECONDS)  # A write within the same tick would leave the stamp as it is.
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return Fingerprint(status.st_size, digest.hexdigest(), _stamp(status))


def confirm(path: Path, old: Fingerprint) -> Fingerprint | None:
    """Return the file's fingerprint if its content is still that of `old`."""
    status = path.stat()
    if status.st_size != old.size:
        return None
    if old.stamp and old.stamp == _stamp(status):
        return old
    new = take_fingerprint(path)
    return new if new.digest == old.digest else None


def _stamp(status: os.stat_result) -> str:
    """It rests on the time of the last change of status, which no program can set back."""
    is_coarse = status.st_ctime_ns % 10_000_000 == 0
    if sys.platform == "win32" or is_coarse:  # Windows gives the time of creation instead.
        return ""
    return f"{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"
