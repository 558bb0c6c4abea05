"""Locks that end with their process, however it ends."""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def try_lock(folder: Path) -> int | None:
    """Return a descriptor that holds the folder's lock, or None if another run has it or has removed it.

    Raises OSError where a lock would prove nothing.
    """
    if sys.platform == "win32":
        raise OSError("folders have no locks")
    import fcntl

    with ExitStack() as stack, suppress(BlockingIOError, FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.lstat(folder)):
            stack.pop_all()
            return descriptor
    return None


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Wait until no other run holds the lock file at `path`, which exists only while one does.

    It is a file, since NFS keeps the lock of a folder to one machine.
    """
    if sys.platform == "win32":
        while True:
            with suppress(FileExistsError, PermissionError):  # The latter while it is being deleted.
                descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
                break
            time.sleep(0.05)
        try:
            yield
        finally:
            os.close(descriptor)
        return
    while True:
        with ExitStack() as stack:
            if (opened := _open_shared(path)) is None:
                continue
            descriptor = opened
            stack.callback(os.close, descriptor)
            _wait_for(descriptor)
            if _is_at(descriptor, path):  # Else the run before has removed it.
                stack.callback(_remove, descriptor, path)
                yield
                return


def _open_shared(path: Path) -> int | None:
    """Return None if the file went away meanwhile."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:  # In a folder such as /tmp, Linux refuses O_CREAT on another user's file.
        try:
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            return None
    with suppress(OSError):  # Other users of a shared folder must be able to wait on it.
        os.fchmod(descriptor, 0o666)
    return descriptor


def _wait_for(descriptor: int) -> None:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except FileNotFoundError:
        return False


def _remove(descriptor: int, path: Path) -> None:
    import fcntl

    with suppress(OSError):
        try:
            os.unlink(path)
        except KeyboardInterrupt:
            if _is_at(descriptor, path):
                os.unlink(path)
            raise
    with suppress(OSError):  # Closing is not enough while a forked process shares the descriptor.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
