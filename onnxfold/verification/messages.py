"""The messages between a check and its worker. They travel as pickles over the worker's own pipes."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

from onnxfold.verification.acceptance import Acceptance
from onnxfold.verification.options import CheckOptions, InterfaceEdits
from onnxfold.verification.verdict import Verdict

OUT_OF_MEMORY_STATUS = 86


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


class Compare(NamedTuple):
    candidate: Path


class MeasureRanges(NamedTuple):
    """Asks for the largest magnitude of each float tensor in the source."""


class FirstFeed(NamedTuple):
    """Asks for inputs on which the source runs."""


class IfLost(NamedTuple):
    """What it means if the worker dies or is stopped from now on."""

    blames_candidate: bool = False  # For a crash: it is doing only what it has done with the source.
    verdict: Verdict | None = None  # The outputs differ, and no excuse has been found yet.
    trying: str | None = None  # An extra kind of run, which another worker can leave out.


class Bug(NamedTuple):
    """The worker's answer when the check itself fails."""

    summary: str
    traceback: str


def send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()
