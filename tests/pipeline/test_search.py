from contextlib import contextmanager

import onnx
import pytest

from onnxfold.pipeline.search import Candidate, Replay, search
from onnxfold.pipeline.selection import make_plan
from onnxfold.settings.options import Options
from tests.support import operators, parse

MODEL = parse(
    """(float[4] x) => (float[4] y) {
    a = Identity(x) b = Sin(a) c = Neg(b) d = Neg(c) e = Cos(d) f = Identity(e) y = Exp(f) }"""
)


@pytest.fixture
def replay():
    return Replay(MODEL, allow_outside_weights=False)


def candidate_of(replay, plan):
    return Candidate(plan, *replay.rewrite(plan), staged=None)


def test_each_plan_goes_before_all_judges_and_only_the_last_stays_staged(replay):
    events = []

    @contextmanager
    def make(plan):
        yield candidate_of(replay, plan)
        events.append("dropped")

    def count(candidate):
        events.append(candidate.model.graph.node_count)

    def keep_signs(candidate):
        guilty = [each for each in candidate.log.rewrites if not {"c", "d"}.isdisjoint(each.values)]
        return candidate.plan.banning(guilty[0].rule, guilty[0].origin) if guilty else None

    with search(make_plan(Options()), make, [count, keep_signs]) as result:
        assert events[:2] == [3, "dropped"] and events[-1] == 5
        assert result.model.operator_counts()["Neg"] == 2


@pytest.mark.parametrize(("op", "before"), [("Neg", 2), ("Identity", 2), ("Identity", 1)])
def test_bisection_finds_the_rewrite_that_brings_in_any_fault(replay, op, before):
    def fault_of(path):
        return "too few" if operators(onnx.load(path)).count(op) < before else None

    candidate = candidate_of(replay, make_plan(Options()))
    position, fault = replay.bisect(candidate, "too few", fault_of)
    counts = [
        replay.rewrite(candidate.plan._replace(stop_after=stop))[0].operator_counts()[op]
        for stop in (position, position + 1)
    ]
    assert counts[0] >= before > counts[1] and fault == "too few"
