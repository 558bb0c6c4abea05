"""A worker process: it does one task after another, so that a crash or a hang costs only one of them."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO

from onnxfold.batch import cache
from onnxfold.batch.task import Task
from onnxfold.errors import ModelError, OnnxfoldError
from onnxfold.pipeline import Options, optimize_model
from onnxfold.report.run import failed_report
from onnxfold.report.schema import ModelReport
from onnxfold.verification.messages import send

_GRACE_SECONDS = 2.0


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.disable()
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a plugin prints must not pass for a reply.
    tasks: SimpleQueue[Task] = SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, tasks), daemon=True).start()
    try:
        replies.write(b"\0")
        while True:
            send(replies, perform(tasks.get()))
            gc.collect()
    except BrokenPipeError:
        os._exit(0)
    except KeyboardInterrupt:  # The task has cleaned up. The parent may not have sent it, so let it see why.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _listen(incoming: IO[bytes], tasks: SimpleQueue[Task]) -> None:
    """When the parent hangs up or dies, give the task a moment to clear away its staged files."""
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            tasks.put(pickle.load(incoming))
    threading.Timer(_GRACE_SECONDS, os._exit, [0]).start()
    os.kill(os.getpid(), signal.SIGTERM)


def perform(task: Task) -> ModelReport:
    try:
        os.chdir(task.folder)
    except OSError as error:
        return failed_report(
            str(task.source),
            f"{task.source}: a worker cannot enter {task.folder}: {error.strerror}. "
            "Workers need the same files under the same paths.",
        )
    try:
        return _optimize(task)
    except Exception as error:  # The pipeline lets its own faults through only under --debug.
        sys.excepthook(type(error), error, error.__traceback__)
        return failed_report(str(task.source), f"{task.source}: {type(error).__name__}: {error}")


def _optimize(task: Task) -> ModelReport:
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
