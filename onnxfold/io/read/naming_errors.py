"""Name the model in the errors that reading it raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxfold.errors import ModelError
from onnxfold.io.stamps import SourceChangedError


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
