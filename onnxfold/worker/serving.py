"""The worker's side: it makes the object, answers for it, and ends with its parent."""

from __future__ import annotations

import gc
import math
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import IO, Any

from onnxfold.errors import OnnxfoldError
from onnxfold.worker.memory import default_memory, used_bytes

CHECKER = "onnxfold.verification.checker:Checker"
OUT_OF_MEMORY_STATUS = 86
RELEASE = ""  # In the place of a method's name.
GRACE_SECONDS = 2.0
_LEAVING = threading.Lock()  # A second signal would break off the cleaning up.
_WATCH_SECONDS = 0.025
_UNWATCHED_SECONDS = 1.0  # Under the default memory limit. A small model is done by then, and spares psutil.


def serve(factory: str) -> None:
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
        send(replies, ("answer", used_bytes()))


def _answer_until_released(requests: SimpleQueue[bytes], replies: IO[bytes]) -> None:
    failure = None
    try:
        factory, setup = pickle.loads(requests.get())
        module, name = factory.split(":")
        served = getattr(import_module(module), name)(setup, lambda note: send(replies, ("note", note)))
        if requests.empty() and hasattr(served, "idle"):
            served.idle()
    except ImportError as error:
        failure = "lost", " ".join(f"cannot start: {error}".split())
    except Exception as error:
        failure = _reply_for(error)
    while True:
        try:
            method, args = pickle.loads(requests.get())
            if method == RELEASE:
                return
            send(replies, failure or ("answer", getattr(served, method)(*args)))
        except Exception as error:
            send(replies, _reply_for(error))
        gc.collect()


def _reply_for(error: Exception) -> tuple[str, Any]:
    import traceback

    if isinstance(error, MemoryError):
        return "lost", "ran out of memory"
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, OnnxfoldError):
        return "error", (error, trace)
    return "bug", (" ".join(f"{type(error).__name__}: {error}".split()), trace)


def send(stream: IO[bytes], message: object) -> None:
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
        if limit < math.inf and used_bytes() > limit:
            os._exit(OUT_OF_MEMORY_STATUS)
        time.sleep(_WATCH_SECONDS if limit < math.inf else 1)
    _leave()


def _leave() -> None:
    """The parent has hung up or died. Work that writes gets a moment to clear away its staged files."""
    if _LEAVING.acquire(blocking=False):
        threading.Timer(GRACE_SECONDS, os._exit, [0]).start()
        os.kill(os.getpid(), signal.SIGTERM)
