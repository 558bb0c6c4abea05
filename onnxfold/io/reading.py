"""What every way of reading a model shares."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from onnxfold.errors import ModelError
from onnxfold.io.source_file import SourceChangedError


@contextmanager
def errors_naming(subject: object) -> Iterator[None]:
    """Put the name of the model before the cause."""
    try:
        yield
    except SourceChangedError:
        raise
    except ModelError as error:
        cause = str(error)
        advice = "" if cause.endswith(".") else ". Export the model again."
        raise ModelError(f"{subject}: {cause}{advice}") from error.__cause__


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building a graph makes no garbage, and each collection would walk all that is built."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
