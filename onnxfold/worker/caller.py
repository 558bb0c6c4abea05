"""The caller's side: it asks questions, and says what became of a worker that does not answer."""

from __future__ import annotations

import math
import pickle
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

from onnxfold.errors import InternalError
from onnxfold.worker.process import NoInterpreterError, process_for
from onnxfold.worker.serving import GRACE_SECONDS, OUT_OF_MEMORY_STATUS, RELEASE, send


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
        try:
            self._process = process_for(factory, writes)
        except NoInterpreterError:
            reason = f"{label} needs a Python interpreter to start, and this program has none"
            raise WorkerLostError(reason) from None
        except OSError as error:
            raise WorkerLostError(f"no worker process could start: {error}") from error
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
        return int(self.ask(RELEASE, seconds=GRACE_SECONDS))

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
            self._process.wait(GRACE_SECONDS + 1 if self._writes else None)
        self._process.kill()
        self._process.wait()

    def _send(self, message: object) -> None:
        data = pickle.dumps(message)  # Unpickling imports, so the listening thread passes on bytes.
        with suppress(OSError, ValueError):  # A dead worker shows as the end of its replies.
            send(self._requests, data)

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
        if status == OUT_OF_MEMORY_STATUS:
            return WorkerLostError(f"{self._label} went over its memory limit")
        name = next((known.name for known in signal.Signals if -known == status), f"exit status {status}")
        if name in ("SIGKILL", "SIGTERM"):
            return WorkerLostError(f"the worker was killed ({name}), perhaps for lack of memory", name)
        return WorkerLostError(f"the runtime crashed ({name})", name)
