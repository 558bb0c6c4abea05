"""Try plans until every judge accepts the result."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from onnxfold.io import StagedOutput
from onnxfold.ir import Model
from onnxfold.rewrite import Plan
from onnxfold.rewrite.log import Log


class Candidate(NamedTuple):
    """What a plan makes of the source."""

    plan: Plan
    model: Model
    log: Log
    staged: Callable[[], StagedOutput]  # The files that would be committed. The first call writes them.


# Returns None to accept a candidate, or the plan to try in its place. It raises where no plan will do,
# and so bounds its own objections. It may replay other plans to find out.
Judge = Callable[[Candidate], Plan | None]


@contextmanager
def search(
    plan: Plan, make: Callable[[Plan], AbstractContextManager[Candidate]], judges: Sequence[Judge]
) -> Iterator[Candidate]:
    """Yield the first candidate that all accept. Each new one goes before all judges again, in order."""
    while True:
        with make(plan) as candidate:
            other = next(filter(None, (judge(candidate) for judge in judges)), None)
            if other is None:
                yield candidate
                return
        plan = other
        del candidate
        gc.collect()  # The collector is paused, and a graph is full of cycles.
