"""Run one task after another in a worker, so that a crash or a hang costs only one of them."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from onnxfold.batch import cache
from onnxfold.batch.task import Task
from onnxfold.errors import ModelError, OnnxfoldError
from onnxfold.pipeline import Options, optimize_model
from onnxfold.report.schema import ModelReport, new_report
from onnxfold.worker import TimeLimitError, Worker, WorkerLostError

_IN_THIS_PROCESS = threading.Lock()
_ENDINGS = {
    "SIGKILL": "its process was killed (SIGKILL), perhaps for lack of memory. Try fewer --jobs.",
    "SIGTERM": "its process was terminated (SIGTERM) by another program. Run the batch again to resume it.",
}


class Runner:
    """Its worker is replaced when it is lost. `close` is for any thread."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._lock = threading.Lock()
        self._closed = False

    def run(self, task: Task) -> ModelReport:
        started = time.monotonic()
        try:
            return self._perform(task)
        except WorkerLostError as lost:
            if self._worker is not None:
                self._worker.close()
            if isinstance(lost, TimeLimitError):
                cause = f"not finished after {task.timeout:g} s. --timeout allows more."
            elif lost.crashed:
                cause = f"its process died ({lost.ending}). Run it alone with --debug to see more."
            else:
                cause = _ENDINGS.get(lost.ending or "", f"{lost}.")
        except Exception as error:  # The pipeline lets its own faults through only under --debug.
            sys.excepthook(type(error), error, error.__traceback__)
            cause = str(error)
        report = new_report(str(task.source), f"{task.source}: {cause}")
        report["seconds"] = round(time.monotonic() - started, 3)
        return report

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._worker is not None:
            self._worker.close()

    def _perform(self, task: Task) -> ModelReport:
        if getattr(sys, "frozen", False):  # Then `sys.executable` is the program itself, and no Python.
            with _IN_THIS_PROCESS:
                return perform(task)
        with self._lock:
            if self._closed:
                raise WorkerLostError("the batch has ended")
            if self._worker is None or not self._worker.is_alive:
                self._worker = Worker(f"{__name__}:performer", None, "the batch", writes=True)
        report: ModelReport = self._worker.ask("perform", task, seconds=task.timeout)
        return report


def performer(*_: object) -> object:
    return SimpleNamespace(perform=perform)


def perform(task: Task) -> ModelReport:
    try:
        os.chdir(task.folder)
    except OSError as error:
        return new_report(
            str(task.source),
            f"{task.source}: a worker cannot enter {task.folder}: {error.strerror}. "
            "Workers need the same files under the same paths.",
        )
    read: cache.Fingerprints = {}

    def before_loading(stage: str) -> None:
        nonlocal read
        if stage == "loading" and task.entry is not None:  # By now the check's worker is on its way.
            read = _fingerprints(task.source, task.options)

    done = optimize_model(task.source, task.output, task.options, before_loading)
    report = done.report
    with suppress(OSError):
        if task.entry is not None and report["output"] is not None:
            from onnxfold.io.stamps import first_changed

            written = _fingerprints(task.output, task.options)
            is_ours = not first_changed(done.written or {})  # Another run may have written it since.
            cache.record(task, report, read, written if is_ours else {})
        elif task.entry is not None and report["nodes_before"] is None:
            _record_if_no_model(task, report)
    return report


def _record_if_no_model(task: Task, report: ModelReport) -> None:
    """Of all failures, only this one depends on nothing but a file's content."""
    from onnxfold.io.read.parsing import parse_file

    read = cache.fingerprints_of([task.source], task.source)
    try:
        parse_file(task.source)
    except ModelError as error:
        if report["message"] == f"{task.source}: {error}":
            cache.record(task, report, read, {})


def _fingerprints(model: Path, options: Options) -> cache.Fingerprints:
    from onnxfold.io import model_files

    try:
        return cache.fingerprints_of(
            model_files(model, allow_outside_weights=options.allow_outside_weights), model
        )
    except (OnnxfoldError, OSError):  # Loading will say what is wrong.
        return {}
