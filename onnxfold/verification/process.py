"""The worker process, as its parent sees it."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from onnxfold.errors import InternalError
from onnxfold.verification.messages import OUT_OF_MEMORY_STATUS, Bug, CheckSetup, IfLost, send

# Not multiprocessing: that imports the caller's script again, and refuses daemonic parents.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from onnxfold.verification.worker import main; main()"
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}  # numpy starts sooner, and does no linear algebra here.
_CLOSED = object()


class WorkerLostError(Exception):
    """The worker died or was stopped. `note` is its last word on what that means."""

    def __init__(self, reason: str, note: IfLost | None = None, crashed: bool = False) -> None:
        super().__init__(reason)
        self.note, self.crashed = note or IfLost(), crashed


class TimeLimitError(WorkerLostError):
    """The worker was stopped at the check's time limit."""


class WorkerTracebackError(Exception):
    """Shows the worker's traceback as the cause of an error in this process."""


class WorkerProcess:
    """Starts a worker on a setup, and puts questions to it. It ends by itself when this process does."""

    def __init__(self, setup: CheckSetup) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:  # It would start the program again.
            raise WorkerLostError("the check needs a Python interpreter to start, and this program has none")
        self._timeout = setup.options.check_timeout
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        # An empty entry is the current folder, where a stray numpy.py must not be picked up.
        search_path = [*(str(entry) for entry in sys.path if entry), package_root]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *search_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise WorkerLostError(f"the worker process could not start: {error}") from error
        self._replies: SimpleQueue[object] = SimpleQueue()
        threading.Thread(target=self._receive, daemon=True).start()
        self._send(setup)

    def ask(self, request: object) -> object:
        """Return the worker's answer, or raise the error that it met."""
        self._send(request)
        deadline = time.monotonic() + self._timeout
        note = IfLost()
        while time.monotonic() < deadline:
            try:
                reply = self._replies.get(timeout=0.2)  # Short waits let Ctrl-C through on Windows.
            except Empty:
                continue
            if isinstance(reply, IfLost):
                note = reply
            elif reply is _CLOSED:
                raise self._cause_of_death(note)
            elif isinstance(reply, Bug):
                message = f"internal error in the check ({reply.summary}). --debug shows where."
                raise InternalError(message) from WorkerTracebackError(f"\n{reply.traceback}")
            elif isinstance(reply, Exception):
                raise reply
            else:
                return reply
        raise TimeLimitError(f"the check did not finish within its time limit of {self._timeout:g} s", note)

    def close(self) -> None:
        """End the worker, and wait until it has let go of the files that it mapped."""
        assert self._process.stdin is not None
        self._process.kill()
        with suppress(OSError):
            self._process.stdin.close()
        self._process.wait()

    def _send(self, message: object) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # A dead worker shows as the end of its replies.
            send(self._process.stdin, message)

    def _receive(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stream, suppress(EOFError, OSError, pickle.UnpicklingError):
            # Whatever a sitecustomize.py printed comes before the worker's NUL.
            while stream.read(1) not in (b"\0", b""):
                pass
            while True:
                self._replies.put(pickle.load(stream))
        self._replies.put(_CLOSED)

    def _cause_of_death(self, note: IfLost) -> WorkerLostError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode
        if status == OUT_OF_MEMORY_STATUS:
            return WorkerLostError("the check went over its memory limit", note)
        name = next((known.name for known in signal.Signals if -known == status), f"exit status {status}")
        if name in ("SIGKILL", "SIGTERM"):
            return WorkerLostError(
                f"the worker process was killed ({name}), perhaps for lack of memory", note
            )
        return WorkerLostError(f"onnxruntime crashed ({name})", note, crashed=True)
