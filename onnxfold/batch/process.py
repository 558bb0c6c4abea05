"""A worker process, as its parent sees it."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from onnxfold.batch.task import Task
from onnxfold.report.run import failed_report
from onnxfold.report.schema import ModelReport
from onnxfold.verification.messages import send

# Not multiprocessing: its pools give up when a process dies, and Dask's workers may not use it.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from onnxfold.batch.worker import main; main()"
_PATIENCE_SECONDS = 3.0
_IN_THIS_PROCESS = threading.Lock()


class Worker:
    """Runs tasks one by one, in a process that is replaced when it is lost. `close` is for any thread."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def run(self, task: Task) -> ModelReport:
        if getattr(sys, "frozen", False):  # Then `sys.executable` is the program itself, and no Python.
            from onnxfold.batch.worker import perform

            with _IN_THIS_PROCESS:
                return perform(task)
        started = time.monotonic()
        try:
            process, is_new = self._ready_process()
        except OSError as error:
            return failed_report(str(task.source), f"{task.source}: no worker process could start: {error}.")
        assert process.stdin is not None and process.stdout is not None
        alarm = threading.Timer(min(task.timeout, threading.TIMEOUT_MAX), _end, [process])
        alarm.daemon = True
        alarm.start()
        try:
            send(process.stdin, task)
            # Whatever a sitecustomize.py printed comes before the worker's NUL.
            while is_new and process.stdout.read(1) not in (b"\0", b""):
                pass
            report: ModelReport = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            is_late = time.monotonic() - started >= task.timeout
            _end(process)
            process.stdout.close()
            cause = (
                f"not finished after {task.timeout:g} s. --timeout allows more."
                if is_late
                else _cause(process)
            )
            report = failed_report(str(task.source), f"{task.source}: {cause}")
            report["seconds"] = round(time.monotonic() - started, 3)
        finally:
            alarm.cancel()
        return report

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._process is not None:
            _end(self._process)

    def _ready_process(self) -> tuple[subprocess.Popen[bytes], bool]:
        with self._lock:
            if self._closed:
                raise OSError("the batch has ended")
            process = self._process
            if process is not None and process.poll() is None and process.stdin and not process.stdin.closed:
                return process, False
            # An empty entry is the current folder, where a stray numpy.py must not be picked up.
            search_path = [
                *(os.path.abspath(entry) for entry in sys.path if entry),
                str(Path(__file__).parents[2]),
            ]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *search_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            return self._process, True


def _end(process: subprocess.Popen[bytes]) -> None:
    """Hang up, which lets the worker clean up; kill it if it is too stuck for that."""
    assert process.stdin is not None
    with suppress(OSError):
        process.stdin.close()
    try:
        process.wait(_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _cause(process: subprocess.Popen[bytes]) -> str:
    status = process.returncode
    name = next((known.name for known in signal.Signals if -known == status), f"exit status {status}")
    if name == "SIGKILL":
        return "its process was killed (SIGKILL), perhaps for lack of memory. Try fewer --jobs."
    if name == "SIGTERM":
        return "its process was terminated (SIGTERM) by another program. Run the batch again to resume it."
    return f"its process died ({name}). Run it alone with --debug to see more."
