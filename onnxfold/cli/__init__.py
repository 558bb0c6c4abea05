"""The command line. Start-up decides the time on small models, so each command is imported when it is run."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    """Run as a program: what is set here holds for the whole process."""
    gc.disable()  # Imports and graphs make a great many objects, and hardly any garbage.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a cancelled job cleans up too.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Else importing numpy starts a thread for each core.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    from onnxfold.cli.group import onnxfold

    try:
        onnxfold.main(prog_name="onnxfold", windows_expand_args=False)
    finally:
        gc.freeze()  # Else the interpreter takes the graph apart, node by node, on its way out.
