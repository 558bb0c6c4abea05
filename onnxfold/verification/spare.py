"""Keep one idle worker for the next check. On a small model, starting one is most of the work."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from contextlib import suppress
from itertools import count

from onnxfold.worker import Worker, WorkerLostError

IDLE_SECONDS = 3.0
MAX_IDLE_BYTES = 200 << 20

_spares: dict[object, Worker] = {}  # Whoever pops one owns it, so threads need no lock.
_timers: list[threading.Timer] = []
_checks = count()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spares.clear)


def surroundings(memory: float | None) -> object:
    """Return what a worker takes from its parent as it starts. It serves only while that holds."""
    with suppress(OSError):
        here = os.stat(".")
        return memory, here.st_dev, here.st_ino, tuple(sys.path), frozenset(os.environ.items())
    return object()


def take(key: object) -> Worker | None:
    return _spares.pop(key, None)


def keep_or_close(worker: Worker, key: object) -> None:
    """A program that checks one model is left with no process."""
    is_kept = False
    try:
        with suppress(WorkerLostError):
            if next(_checks) and worker.is_waiting and worker.release() <= MAX_IDLE_BYTES:
                close_all()
                is_kept = _spares.setdefault(key, worker) is worker
    finally:
        if not is_kept:
            worker.close()
    if is_kept:
        _timers.append(timer := threading.Timer(IDLE_SECONDS, close_all))
        timer.daemon = True
        timer.start()


@atexit.register
def close_all() -> None:
    for timer in _timers[:]:
        timer.cancel()
    _timers.clear()
    for key in list(_spares):
        if (worker := take(key)) is not None:
            worker.close()
