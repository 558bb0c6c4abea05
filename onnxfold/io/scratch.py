"""Temporary folders. Those of a killed run are removed by the next."""

from __future__ import annotations

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from zlib import crc32

from onnxfold.io.write.locks import try_lock


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # Machines may share the temporary folder, and yet not see each other's locks.
    prefix = f"onnxfold-scratch-{crc32(os.fsencode(platform.node())):08x}-"
    _remove_abandoned(prefix)
    with ExitStack() as stack:
        while True:
            folder = Path(tempfile.mkdtemp(prefix=prefix))
            try:
                lock = try_lock(folder)
            except OSError:  # Without locks, no other run takes it for abandoned.
                break
            if lock is not None:
                stack.callback(os.close, lock)
                break
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def _remove_abandoned(prefix: str) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with suppress(OSError):
            if (lock := try_lock(folder)) is not None:
                if os.fstat(lock).st_uid == os.geteuid():
                    shutil.rmtree(folder, ignore_errors=True)
                os.close(lock)
