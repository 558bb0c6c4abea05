"""The user's data is for the source. An input that a cut makes gets what the source computes from it."""

from __future__ import annotations

from typing import Any

from onnxfold.io import ModelSource
from onnxfold.pipeline.checking import as_file
from onnxfold.settings.options import CheckOptions
from onnxfold.verification import Check, InterfaceEdits

Feeds = tuple[dict[str, Any], ...]


def data_at_cut(source: ModelSource, options: CheckOptions, edits: InterfaceEdits) -> Feeds:
    """Return the feeds with the cut's values added. Raises UnverifiedError if the source does not run."""
    with as_file(source) as path, Check(path, options, edits) as check:
        return tuple(check.given_feeds())
