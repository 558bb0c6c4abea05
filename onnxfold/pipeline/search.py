"""Try plans until every judge accepts the result. Each plan is replayed from the source."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar

from onnxfold.io import ModelSource, StagedOutput, load_model
from onnxfold.io.stamps import Stamp, confirm_unchanged
from onnxfold.ir import Model
from onnxfold.pipeline.checking import temporary_file, weights_mode
from onnxfold.rewrite import Phase, Plan, rewrite
from onnxfold.rewrite.log import Log
from onnxfold.rewrite.registry import PASSES
from onnxfold.tuples import NamedTuple

Fault = TypeVar("Fault")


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


class Replay:
    """The same plan gives the same model and the same log each time."""

    def __init__(self, source: ModelSource, allow_outside_weights: bool) -> None:
        self._source = source
        self._allow_outside_weights = allow_outside_weights
        self._loaded: Model | None = None
        self.stamps: dict[Path, Stamp] = {}  # Of the source's files, as they were first loaded.

    def source(self) -> Model:
        """Return the source, only to look at: the next rewrite uses up this copy."""
        if self._loaded is None:
            self._loaded = self.load()
        return self._loaded

    def load(self) -> Model:
        """Return a copy of the source that is the caller's to change."""
        confirm_unchanged(self.stamps)
        model = load_model(self._source, allow_outside_weights=self._allow_outside_weights)
        model.stamps = self.stamps = model.stamps | self.stamps
        return model

    def rewrite(self, plan: Plan) -> tuple[Model, Log]:
        model, self._loaded = self.source(), None
        log = rewrite(model, plan)
        if plan.then and (plan.stop_after is None or plan.stop_after > len(log.rewrites)):
            for node in model.graph.all_nodes():
                node.frozen = False  # These passes were planned on the saved file, which has no such marks.
            log.rewrites += rewrite(model, plan._replace(passes=plan.then, stop_after=None)).rewrites
        return model, log

    def as_file(self, plan: Plan) -> AbstractContextManager[Path]:
        return temporary_file(self.rewrite(plan)[0], weights_mode(plan))

    def bisect(
        self, candidate: Candidate, fault: Fault, fault_of: Callable[[Path], Fault | None]
    ) -> tuple[int, Fault]:
        """Return the place in the log of the rewrite that brings in a fault, and the fault just after it.

        The place is -1 if the fault is there before any rewrite.
        """
        rewrites = candidate.log.rewrites
        # A replay always makes the edits, which come first.
        edits = sum(PASSES[each.pass_name].phase is Phase.EDIT for each in rewrites)
        good, bad = edits - 1, len(rewrites)
        while bad - good > 1:
            middle = (good + bad) // 2
            with self.as_file(candidate.plan._replace(stop_after=middle)) as path:
                found = fault_of(path)
            if found is None:
                good = middle
            else:
                bad, fault = middle, found
        return bad - 1, fault
