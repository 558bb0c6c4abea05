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

from onnxfold.verification.protocol import OUT_OF_MEMORY_STATUS, CandidateRunning, Job, send

# Not multiprocessing: that imports the caller's script again, and refuses daemonic parents.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from onnxfold.verification.worker import main; main()"
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}  # numpy starts sooner, and does no linear algebra here.
_CLOSED = object()


class WorkerLostError(Exception):
    """The worker died or was stopped. `by_candidate`: it crashed on a candidate where the source ran."""

    def __init__(self, reason: str, crashed: bool = False, by_candidate: bool = False) -> None:
        super().__init__(reason)
        self.crashed, self.by_candidate = crashed, by_candidate


class WorkerProcess:
    """Starts a worker on a job, and puts questions to it. It ends by itself when this process does."""

    def __init__(self, job: Job) -> None:
        self._timeout = job.options.timeout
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
        self._send(job)

    def ask(self, request: object) -> object:
        """Return the worker's answer, or raise the error that it met."""
        self._send(request)
        deadline = time.monotonic() + self._timeout
        candidate_running = False
        while time.monotonic() < deadline:
            try:
                reply = self._replies.get(timeout=0.2)  # Short waits let Ctrl-C through on Windows.
            except Empty:
                continue
            if isinstance(reply, CandidateRunning):
                candidate_running = reply.running
            elif reply is _CLOSED:
                raise self._cause_of_death(candidate_running)
            elif isinstance(reply, Exception):
                raise reply
            else:
                return reply
        raise WorkerLostError(f"the check did not finish within its time limit of {self._timeout:g} s")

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

    def _cause_of_death(self, candidate_running: bool) -> WorkerLostError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode
        if status == OUT_OF_MEMORY_STATUS:
            return WorkerLostError("the check went over its memory limit")
        name = next((known.name for known in signal.Signals if -known == status), f"exit status {status}")
        if name in ("SIGKILL", "SIGTERM"):
            return WorkerLostError(f"the worker process was killed ({name}), perhaps for lack of memory")
        return WorkerLostError(f"onnxruntime crashed ({name})", crashed=True, by_candidate=candidate_running)
