"""What can be checked with no input at all: that a candidate loads if its source does."""

from __future__ import annotations

from pathlib import Path

from onnxfold.io import weightless_proto
from onnxfold.runtimes import Level, LoadOptions, RunError, Runtime, TooNewError
from onnxfold.verification.messages import CheckSetup

_LEVELS: dict[Level, str] = {"none": "", "all": " with default session options"}


def load_fault(setup: CheckSetup, runtime: Runtime, candidate: Path) -> str | None:
    """Return words that follow the candidate's name, if it fails to load where the source loads."""

    def failure(path: Path, level: Level) -> RunError | None:
        proto, folder = weightless_proto(path, allow_outside_weights=setup.options.allow_outside_weights)
        model = proto if runtime.capabilities.protos else path
        try:
            runtime.load(model, LoadOptions(level, weights=folder, any_opset=True))
        except RunError as error:
            return error
        return None

    for level, words in _LEVELS.items():
        if level in runtime.capabilities.levels and (error := failure(candidate, level)):
            if error.exhausted or isinstance(error, TooNewError) or failure(setup.source, level):
                return None
            return f"does not load{words}, though the other does: {error}"
    return None
