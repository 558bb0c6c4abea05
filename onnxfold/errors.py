"""The failures that onnxfold reports. Each message names the cause and what to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar


class OnnxfoldError(Exception):
    """Base of every failure. `report` holds the run's report where it got far enough to have one."""

    exit_status: ClassVar[int] = 3
    report: dict[str, Any] | None = None


class MismatchError(OnnxfoldError):
    """The outputs differ, or a rewrite was rolled back under `strict`."""

    exit_status = 1


class OptionError(OnnxfoldError):
    """A bad option, config file or target file."""

    exit_status = 2


class ModelError(OnnxfoldError):
    """A model cannot be read."""

    exit_status = 3


class OutputError(OnnxfoldError):
    """An output cannot be written."""

    exit_status = 3


class TooLargeError(OutputError):
    """A model does not fit into one protobuf message."""


class InternalError(OnnxfoldError):
    """A bug in a rule or in the check."""

    exit_status = 3


class GateError(OnnxfoldError):
    """A target, an opset or a budget is not met."""

    exit_status = 4


class UnverifiedError(OnnxfoldError):
    """The check could not run, and it was required."""

    exit_status = 5


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the nearest choice; else nothing."""
    from difflib import get_close_matches

    matches = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]!r}?" if matches else ""
