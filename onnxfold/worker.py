"""An object in a process of its own, so that its crash or hang cannot take the caller along.

Not multiprocessing: that imports the caller's script again, and refuses daemonic parents such as Dask's.
Messages travel as pickles over the worker's own pipes.
"""

from __future__ import annotations

import gc
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from onnxfold.errors import InternalError, OnnxfoldError

CHECKER = "onnxfold.verification.checker:Checker"
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from onnxfold.worker import serve; serve(sys.argv[1])"
_OUT_OF_MEMORY_STATUS = 86
_RELEASE = ""  # In the place of a method's name.
_LEAVING = threading.Lock()  # A second signal would break off the cleaning up.
_GRACE_SECONDS = 2.0
_WATCH_SECONDS = 0.025
_UNWATCHED_SECONDS = 1.0  # Under the default memory limit. A small model is done by then, and spares psutil.
_early: dict[str, subprocess.Popen[bytes]] = {}


class WorkerLostError(Exception):
    """The worker gave no answer. `ending` is the signal or the exit status, if it died."""

    def __init__(self, reason: str, ending: str | None = None) -> None:
        super().__init__(reason)
        self.ending, self.crashed = ending, ending not in (None, "SIGKILL", "SIGTERM")


class TimeLimitError(WorkerLostError):
    """It is still at work, and must be closed."""


class WorkerTracebackError(Exception):
    """Shows the worker's traceback as the cause of an error in this process."""


class Worker:
    """Makes `factory(setup, notify)` in a new process, which ends when this one does.

    `factory` is "module:name", and `label` is what messages call the work. If the object has a method
    `idle`, that uses the wait for the first question. `memory` is a limit in bytes, and None is half of
    the machine's. A worker that `writes` files gets KeyboardInterrupt when it is ended, and may print.
    """

    def __init__(
        self, factory: str, setup: object, label: str, memory: float | None = math.inf, writes: bool = False
    ) -> None:
        self._label, self._writes = label, writes
        early = None if writes else _early.pop(factory, None)
        _end_early()
        self._process = early or _start(factory, label, writes)
        assert self._process.stdin is not None
        self._requests = self._process.stdin
        self._replies: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        threading.Thread(target=self._receive, args=[self._process.stdout], daemon=True).start()
        self._send((memory, writes))
        self.assign(factory, setup)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def assign(self, factory: str, setup: object) -> None:
        """Make the object: at the start, and again after `release`."""
        self.is_waiting = False  # Whether it has answered all that it was asked.
        self._send((factory, setup))

    def release(self) -> int:
        """Drop the object and so its files, and return the bytes that the process still uses."""
        return int(self.ask(_RELEASE, seconds=_GRACE_SECONDS))

    def ask(
        self, method: str, *args: object, seconds: float = math.inf, on_note: Callable[[Any], object] = id
    ) -> Any:
        """Call a method of the object. `on_note` gets what it passes to `notify` meanwhile.

        Our own errors keep their types, and any other is an InternalError. Both show where they arose.
        """
        self.is_waiting = False
        self._send((method, args))
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                kind, content = self._replies.get(timeout=0.2)  # Short waits let Ctrl-C through on Windows.
            except Empty:
                continue
            if kind == "answer":
                self.is_waiting = True
                return content
            if kind == "note":
                on_note(content)
            elif kind == "lost":
                raise WorkerLostError(f"{self._label} {content}") if content else self._cause_of_death()
            else:
                error, trace = content
                if kind == "bug":
                    error = InternalError(f"internal error in {self._label} ({error}). --debug shows where.")
                raise error from WorkerTracebackError(f"\n{trace}")
        raise TimeLimitError(f"{self._label} did not finish within its time limit of {seconds:g} s")

    def close(self) -> None:
        """End the worker, from any thread, and wait until it has let go of its files."""
        if not self._writes:
            self._process.kill()
        with suppress(OSError):
            self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS + 1 if self._writes else None)
        self._process.kill()
        self._process.wait()

    def _send(self, message: object) -> None:
        data = pickle.dumps(message)  # Unpickling imports, so the listening thread passes on bytes.
        with suppress(OSError, ValueError):  # A dead worker shows as the end of its replies.
            _send(self._requests, data)

    def _receive(self, stream: IO[bytes]) -> None:
        with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
            while stream.read(1) not in (b"\0", b""):  # Whatever a sitecustomize.py printed comes first.
                pass
            while True:
                self._replies.put(pickle.load(stream))
        self._replies.put(("lost", None))

    def _cause_of_death(self) -> WorkerLostError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode
        if status == _OUT_OF_MEMORY_STATUS:
            return WorkerLostError(f"{self._label} went over its memory limit")
        name = next((known.name for known in signal.Signals if -known == status), f"exit status {status}")
        if name in ("SIGKILL", "SIGTERM"):
            return WorkerLostError(f"the worker was killed ({name}), perhaps for lack of memory", name)
        return WorkerLostError(f"the runtime crashed ({name})", name)


def _start(factory: str, label: str, writes: bool) -> subprocess.Popen[bytes]:
    if getattr(sys, "frozen", False) or not sys.executable:  # It would start the program again.
        raise WorkerLostError(f"{label} needs a Python interpreter to start, and this program has none")
    # An empty entry is the current folder, where a stray numpy.py must not be picked up.
    search_path = [os.path.abspath(entry) for entry in (*sys.path, str(Path(__file__).parents[1])) if entry]
    try:
        return subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, factory, *search_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if writes else subprocess.DEVNULL,
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},  # numpy starts sooner.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as error:
        raise WorkerLostError(f"no worker process could start: {error}") from error


@contextmanager
def started_early(factory: str) -> Iterator[None]:
    """Let a process do its imports now. It becomes the next worker if that is of this kind, and else ends."""
    with suppress(WorkerLostError):  # The worker tries again, and reports it.
        _early[factory] = _start(factory, "", writes=False)
    try:
        yield
    finally:
        _end_early()


def _end_early() -> None:
    while _early:
        with _early.popitem()[1] as process:
            process.kill()


def serve(factory: str) -> None:
    """The worker's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    gc.disable()  # Imports and graphs make many objects and little garbage.
    sys.setswitchinterval(0.0005)  # A thread between two runs must not wait long for one in Python.
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a plugin or native code prints must not pass for a reply.
    replies.write(b"\0")
    if factory == CHECKER:  # It may have been started early. An error comes again with the first message.
        with suppress(Exception):
            import_module(factory.partition(":")[0])
    memory, writes = pickle.loads(pickle.load(incoming))
    if writes:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _answer_all(memory, incoming, replies)
    except BrokenPipeError:
        os._exit(0)
    except KeyboardInterrupt:  # The work has cleaned up. The parent may not have sent it, so let it see why.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _answer_all(memory: float | None, incoming: IO[bytes], replies: IO[bytes]) -> None:
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    threading.Thread(target=_watch, args=(memory, os.getppid()), daemon=True).start()
    while True:
        _answer_until_released(requests, replies)
        gc.collect()
        _send(replies, ("answer", _used_bytes()))


def _answer_until_released(requests: SimpleQueue[bytes], replies: IO[bytes]) -> None:
    failure = None
    try:
        factory, setup = pickle.loads(requests.get())
        module, name = factory.split(":")
        served = getattr(import_module(module), name)(setup, lambda note: _send(replies, ("note", note)))
        if requests.empty() and hasattr(served, "idle"):
            served.idle()
    except ImportError as error:
        failure = "lost", " ".join(f"cannot start: {error}".split())
    except Exception as error:
        failure = _reply_for(error)
    while True:
        try:
            method, args = pickle.loads(requests.get())
            if method == _RELEASE:
                return
            _send(replies, failure or ("answer", getattr(served, method)(*args)))
        except Exception as error:
            _send(replies, _reply_for(error))
        gc.collect()


def _reply_for(error: Exception) -> tuple[str, Any]:
    import traceback

    if isinstance(error, MemoryError):
        return "lost", "ran out of memory"
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, OnnxfoldError):
        return "error", (error, trace)
    return "bug", (" ".join(f"{type(error).__name__}: {error}".split()), trace)


def _send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _listen(incoming: IO[bytes], requests: SimpleQueue[bytes]) -> None:
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(incoming))
    _leave()


def _watch(limit: float | None, parent: int) -> None:
    if limit is None:
        time.sleep(_UNWATCHED_SECONDS)
        limit = default_memory()
    while os.getppid() == parent:  # A fork of the parent can hold the pipe open after the parent has died.
        if limit < math.inf and _used_bytes() > limit:
            os._exit(_OUT_OF_MEMORY_STATUS)
        time.sleep(_WATCH_SECONDS if limit < math.inf else 1)
    _leave()


def _leave() -> None:
    """The parent has hung up or died. Work that writes gets a moment to clear away its staged files."""
    if _LEAVING.acquire(blocking=False):
        threading.Timer(_GRACE_SECONDS, os._exit, [0]).start()
        os.kill(os.getpid(), signal.SIGTERM)


def _used_bytes() -> int:
    """Leave out mapped files where the system tells them apart: it can drop those at will."""
    import psutil

    used = psutil.Process().memory_info()
    return int(used.vms if psutil.WINDOWS else used.rss - getattr(used, "shared", 0))


def default_memory() -> int:
    return machine_bytes() // 2


def machine_bytes() -> int:
    import psutil

    sizes: list[int] = [psutil.virtual_memory().total]
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", container_limit).read_bytes()))
    return min(sizes)
