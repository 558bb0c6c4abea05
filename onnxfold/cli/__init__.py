"""The command line. Start-up decides the time on small models, so each command is imported when it is run."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NoReturn

INTERRUPTED = 130


def main() -> NoReturn:
    """Run as a program: what is set here holds for the whole process."""
    gc.disable()  # Imports and graphs make a great many objects, and hardly any garbage.
    interrupts = _interrupts()
    for number in interrupts:  # Nothing needs cleaning up yet, and an exception within onnx's import aborts.
        signal.signal(number, lambda *_: os._exit(INTERRUPTED))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Else importing numpy starts a thread for each core.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    statuses: list[object] = []
    atexit.register(_leave_at_once, statuses)  # Registered first, so every other handler runs before it.
    try:
        with _worker_for(sys.argv[1:]):
            for number in interrupts:
                signal.signal(number, signal.default_int_handler)
            from onnxfold.cli.group import onnxfold

            onnxfold.main(prog_name="onnxfold", windows_expand_args=False)
    except SystemExit as leaving:
        statuses.append(leaving.code)
        raise
    except KeyboardInterrupt:  # Before a command has started, or while one reports the first.
        sys.exit(INTERRUPTED)


def _interrupts() -> list[int]:
    """Ctrl-C, a cancelled job and a closed terminal, but for what the program was told to ignore."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    return [n for n in numbers if signal.getsignal(n) in (signal.SIG_DFL, signal.default_int_handler)]


def _worker_for(arguments: list[str]) -> AbstractContextManager[None]:
    """A small model waits for the check's worker, so that starts even before the arguments are parsed."""
    if arguments[:1] not in (["optimize"], ["verify"]) or {"--no-verify", "--help"}.intersection(arguments):
        return nullcontext()
    from onnxfold.worker import CHECKER, can_fork, started_early

    # One import of numpy and onnx then serves both processes. A folder's run may need neither.
    starts_threads = os.environ["OPENBLAS_NUM_THREADS"] != "1"  # They would rule out the fork.
    if can_fork() and not starts_threads and any(map(os.path.isfile, arguments[1:2])):
        with suppress(Exception):  # The command meets it again, and reports it.
            import onnx  # noqa: F401
    return started_early(CHECKER)


def _leave_at_once(statuses: list[object]) -> None:
    """Spare taking apart the graph, the modules and onnx's schemas: a tenth of a small model's time."""
    if statuses and isinstance(statuses[0], int):
        with suppress(OSError):  # Then the interpreter meets the error again, and reports it.
            if sys.stdout is not None:  # It may have been closed, as by `>&-`.
                sys.stdout.flush()
            with suppress(OSError):  # The reader of a trace may have had enough.
                if sys.stderr is not None:
                    sys.stderr.flush()
            os._exit(statuses[0])
