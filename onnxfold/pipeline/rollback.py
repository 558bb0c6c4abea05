"""Find the rewrite that made the outputs differ."""

from __future__ import annotations

from typing import NamedTuple

from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.replay import Replay
from onnxfold.rewrite import Phase, Plan
from onnxfold.rewrite.log import Log, Rewrite
from onnxfold.rewrite.registry import PASSES
from onnxfold.verification import Check, Verdict


class Blame(NamedTuple):
    position: int  # How many rewrites came before it.
    rewrite: Rewrite
    verdict: Verdict  # On the model just after it.


def find_guilty(replay: Replay, plan: Plan, log: Log, check: Check, verdict: Verdict) -> Blame | None:
    """Bisect the log of a mismatching run. None means that it differs before any pass has run."""

    def verdict_after(count: int) -> Verdict:
        with temporary_file(replay.rewrite(plan._replace(stop_after=count))[0]) as path:
            return check.compare(path)

    # A replay always makes the edits, which come first.
    edits = sum(PASSES[rewrite.pass_name].phase is Phase.EDIT for rewrite in log.rewrites)
    good, bad = edits - 1, len(log.rewrites)
    while bad - good > 1:
        middle = (good + bad) // 2
        found = verdict_after(middle)
        if found.status == "mismatch":
            bad, verdict = middle, found
        else:
            good = middle
    return Blame(bad - 1, log.rewrites[bad - 1], verdict) if bad else None


def describe(rewrite: Rewrite) -> str:
    nodes = ", ".join(map(repr, rewrite.nodes[:4])) + (", ..." if len(rewrite.nodes) > 4 else "")
    return f"the rule {rewrite.rule} of {rewrite.pass_name}" + (f" at {nodes}" if nodes else "")
