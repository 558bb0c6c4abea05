"""What both shims share: warnings, and the refusal of what we cannot do."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from onnxfold.api import Result
from onnxfold.errors import OptionError
from onnxfold.report.run import warnings_of


def cannot_honour(what: str, advice: str = "Leave it out.") -> OptionError:
    return OptionError(f"onnxfold cannot honour {what}. {advice}")


def refuse_unknown(keywords: Iterable[str], known: Iterable[str]) -> None:
    """A misspelt or newer keyword may ask for anything."""
    for name in sorted(set(keywords).difference(known)):
        raise cannot_honour(f"the keyword {name!r}")


def listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def warn(message: str, depth: int = 1) -> None:
    """`depth` counts our calls between the caller's and this one."""
    warnings.warn(f"onnxfold: {message}", RuntimeWarning, stacklevel=2 + depth)


def pass_on_warnings(result: Result) -> None:
    """These callers never see a report."""
    for warning in warnings_of(result.report["models"][0]):
        warn(warning, depth=2)
