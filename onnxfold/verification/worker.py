"""The worker process: it runs onnxruntime, so that a crash or a hang cannot take the caller along."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import threading
import time
import traceback
from queue import SimpleQueue
from typing import IO, Any

from onnxfold.errors import OnnxfoldError
from onnxfold.verification import memory
from onnxfold.verification.messages import OUT_OF_MEMORY_STATUS, Bug, CheckSetup, send
from onnxfold.verification.verdict import Verdict

_WATCH_SECONDS = 0.025


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    incoming, replies = _take_pipes()
    setup: CheckSetup = pickle.load(incoming)
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    limit = setup.options.check_memory or memory.machine_bytes() // 2
    threading.Thread(target=_watch, args=(limit, os.getppid()), daemon=True).start()
    gc.disable()  # Imports and graphs make many objects and little garbage.
    failure: object = None
    try:
        from onnxfold.verification.checker import Checker

        checker = Checker(setup, lambda note: send(replies, note))
        if requests.empty():
            checker.look_ahead()
    except ImportError as error:
        failure = Verdict("unverified", " ".join(f"the check cannot start: {error}".split()))
    except Exception as error:
        failure = _answer_for(error)
    while True:
        request = requests.get()
        try:
            answer = failure or checker.answer(request)
        except Exception as error:
            answer = _answer_for(error)
        send(replies, answer)
        gc.collect()


def _answer_for(error: Exception) -> object:
    if isinstance(error, OnnxfoldError):
        return error
    if isinstance(error, MemoryError):
        return Verdict("unverified", "the check ran out of memory", cut_short=True)
    summary = " ".join(f"{type(error).__name__}: {error}".split())
    return Bug(summary, "".join(traceback.format_exception(error)))


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Move the pipes off the standard streams, where native code may print."""
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    replies.write(b"\0")
    return incoming, replies


def _listen(incoming: IO[bytes], requests: SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(pickle.load(incoming))
    finally:
        os._exit(0)  # The parent is gone.


def _watch(limit: int, parent: int) -> None:
    # A fork of the parent can hold the pipe open after the parent has died.
    while os.getppid() == parent:
        if memory.used_bytes() > limit:
            os._exit(OUT_OF_MEMORY_STATUS)
        time.sleep(_WATCH_SECONDS)
    os._exit(0)
