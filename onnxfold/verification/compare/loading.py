"""What can be checked with no input at all: that a candidate loads if its source does."""

from __future__ import annotations

from pathlib import Path

from onnxfold.io import weightless_proto
from onnxfold.verification.messages import CheckSetup
from onnxfold.verification.runtime import DEFAULT_OPTIONS, RunError, Runtime


def load_fault(setup: CheckSetup, runtime: Runtime, candidate: Path) -> str | None:
    """Return words that follow the candidate's name, if it fails to load where the source loads."""

    def failure(path: Path, extra: dict[str, str]) -> RunError | None:
        proto, config = weightless_proto(path, allow_outside_weights=setup.options.allow_outside_weights)
        try:
            runtime.load(proto, {**config, **extra})
        except RunError as error:
            return error
        return None

    for extra, words in (({}, ""), ({DEFAULT_OPTIONS: "1"}, " with default session options")):
        if error := failure(candidate, extra):
            # An opset that is newer than onnxruntime is the user's choice, and says nothing of the model.
            if error.exhausted or runtime.opset_ran_as is not None or failure(setup.source, extra):
                return None
            return f"does not load{words}, though the other does: {error}"
    return None
