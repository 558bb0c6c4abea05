"""The messages between a check and its worker."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from onnxfold.settings.options import CheckOptions
from onnxfold.verification.acceptance import Acceptance
from onnxfold.verification.options import InterfaceEdits
from onnxfold.verification.verdict import Verdict


class CheckSetup(NamedTuple):
    """The first message to a worker."""

    source: Path
    options: CheckOptions
    edits: InterfaceEdits
    acceptance: Acceptance
    foreign: bool
    cautious: bool = False  # Leave out the unusual inputs, since one may have crashed onnxruntime.
    lost: Mapping[str, bool] = {}  # What earlier workers died `trying`, and whether by a crash.
    load_only: bool = False  # Earlier workers could not finish, so see only whether the candidate loads.


class IfLost(NamedTuple):
    """What it means if the worker dies or is stopped from now on."""

    blames_candidate: bool = False  # For a crash: it is doing only what it has done with the source.
    verdict: Verdict | None = None  # The outputs differ, and no excuse has been found yet.
    trying: str | None = None  # An extra kind of run, which another worker can leave out.
