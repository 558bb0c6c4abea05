"""Start a worker's process: a new interpreter, or at the start of the program a copy of this one."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from onnxfold.worker.serving import serve

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; from onnxfold.worker.serving import serve; serve(sys.argv[1])"
)
_early: dict[str, Process] = {}


class NoInterpreterError(OSError):
    """The program is frozen, so `sys.executable` would start it again."""


class Fork:
    """A copy of this process that serves, with as much of Popen's interface as a worker needs."""

    def __init__(self, factory: str) -> None:
        (its_input, requests), (replies, its_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self.returncode: int | None = None
        self._reaping = threading.RLock()
        try:
            self.pid = os.fork()
            if not self.pid:
                self._become_worker(factory, its_input, its_output)
        finally:
            os.close(its_input)
            os.close(its_output)

    def _become_worker(self, factory: str, incoming: int, outgoing: int) -> NoReturn:
        try:
            for number in (signal.SIGTERM, signal.SIGHUP):
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
            self.stdin.close()
            self.stdout.close()
            for standard, new in enumerate((incoming, outgoing, os.open(os.devnull, os.O_WRONLY))):
                os.dup2(new, standard)
                os.close(new)
            serve(factory)
        finally:
            os._exit(1)

    def poll(self) -> int | None:
        with self._reaping:
            if self.returncode is None:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                except ChildProcessError:  # Whoever started the program had it ignore SIGCHLD.
                    pid, status = self.pid, 0
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
            return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        start = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired("the worker", timeout)
            time.sleep(0.001)
        return status

    def kill(self) -> None:
        with self._reaping, suppress(ProcessLookupError):  # Once reaped, its number may be another's.
            if self.poll() is None:
                os.kill(self.pid, signal.SIGKILL)


Process = subprocess.Popen[bytes] | Fork


def process_for(factory: str, writes: bool) -> Process:
    early = None if writes else _early.pop(factory, None)
    _end_early()
    return early or _spawn(factory, writes)


@contextmanager
def started_early(factory: str) -> Iterator[None]:
    """Let a process do its imports now. It becomes the next worker if that is of this kind, and else ends.

    Only for the start of a program of our own, since the process may be a copy of it.
    """
    with suppress(OSError):  # The worker tries again, and reports it.
        _early[factory] = Fork(factory) if can_fork() else _spawn(factory, writes=False)
    try:
        yield
    finally:
        _end_early()


def can_fork() -> bool:
    """Another thread may hold a lock that the copy needs, and a closed standard stream frees its number."""
    has_streams = None not in (sys.stdin, sys.stdout, sys.stderr)
    try:
        return sys.platform == "linux" and has_streams and len(os.listdir("/proc/self/task")) == 1
    except OSError:  # A chroot or a sandbox may lack /proc.
        return False


def _spawn(factory: str, writes: bool) -> subprocess.Popen[bytes]:
    if getattr(sys, "frozen", False) or not sys.executable:
        raise NoInterpreterError
    # An empty entry is the current folder, where a stray numpy.py must not be picked up.
    search_path = [os.path.abspath(entry) for entry in (*sys.path, str(Path(__file__).parents[2])) if entry]
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, factory, *search_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if writes else subprocess.DEVNULL,
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ},  # numpy starts sooner.
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _end_early() -> None:
    while _early:
        process = _early.popitem()[1]
        process.kill()
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            pipe.close()
