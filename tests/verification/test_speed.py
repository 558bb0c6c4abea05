import numpy as np
import pytest

from onnxfold.report.formats.terminal import render
from onnxfold.report.speed import profile_blocks
from onnxfold.runtimes import NodeTime
from onnxfold.runtimes.ort_trace import read_trace
from onnxfold.verification import Check, CheckOptions
from onnxfold.verification.check import Sample
from onnxfold.verification.profile import summarize
from onnxfold.verification.speed import Speed
from onnxfold.verification.timing import Race, TimingOptions, _drift, stopwatch
from tests.support import normal, parse
from tests.verification.helpers import saved


def speed(*ratios):
    return Speed([Race(ratio, (1, 1), (0, 0), "", "") for ratio in ratios])


@pytest.mark.parametrize(
    ("ratios", "wins", "loses"),
    [
        ((1.05, 1.06, 1.04), True, False),
        ((1.5, 2.2, 1.9), True, False),
        ((1.5, 1.5), False, False),
        ((1.3, 1.3, 1.01), False, False),
        ((1.03, 1.04, 1.2), False, False),
        ((1.3, 1.3, 1.01, 1.28, 1.9), True, False),
        ((1.3, 1.3, 1.01, 1.0, 1.3), False, False),
        ((1.0, 0.99, 1.01), False, False),
        ((0.98, 0.9, 1.1), False, False),
        ((0.96, 0.9, 1.1), False, True),
        ((0.98, 0.98, 0.98), False, True),
    ],
)
def test_only_a_difference_beyond_the_noise_counts(ratios, wins, loses):
    assert (speed(*ratios).wins, speed(*ratios).loses) == (wins, loses)


def test_racing_goes_on_only_while_a_win_is_in_doubt():
    assert all(speed(*ratios).may_yet_win for ratios in ([1.1], [1.1, 1], [1.1, 1, 1.1], [1.03, 1.04, 1.2]))
    assert not any(speed(*ratios).may_yet_win for ratios in ([1.01], [1.1, 1, 1], [1.1, 1.1, 1.1]))


def test_drift_is_the_worst_float_outputs_relative_distance():
    sample = Sample({}, {"y": np.float32([3, 4, np.inf]), "n": np.int64([1]), "z": np.float32([0])})
    assert _drift(sample, {"y": np.float32([3, 5, 0]), "n": np.int64([9])}) == pytest.approx(0.2)
    assert _drift(sample, {"y": np.float32([3, np.nan, 0])}) == _drift(sample, {"y": np.zeros(2)}) == np.inf


def test_a_race_runs_every_sample_in_both_models(tmp_path):
    first, second = (
        saved(parse(f"(float[N] x) => (float[N] y) {{ y = {op}(x) }}"), tmp_path, f"{op}.onnx")
        for op in ("Abs", "Relu")
    )
    samples = [Sample({"x": np.float32(x)}, {"y": np.abs(np.float32(x))}) for x in ([1], [-3, 4])]
    race = stopwatch(CheckOptions(), id).race([first, second], samples, TimingOptions(seconds=0, threads=2))
    assert (race.drifts, race.clock) == ([0, pytest.approx(0.6)], "wall")


def test_the_users_feeds_are_timed_at_a_typical_size_and_both_ends(tmp_path):
    path = saved(parse("(float[N,64] x) => (float[N,64] y) { y = Exp(x) }"), tmp_path)
    data = tuple({"x": normal(n, 64)} for n in (5, 900, 1, 5, 70, 300))
    with Check(path, CheckOptions(data=data)) as check:
        assert [len(sample.outputs["y"]) for sample in check.source_samples()] == [70, 1, 900]


def test_a_profile_names_nodes_inside_bodies_whatever_their_names_hold(tmp_path):
    model = parse(
        """(float[2,3] x, int64 n) => (float[2,3] y) { y = Loop(n, "", x) <body =
        b (int64 i, bool on, float[2,3] h) => (bool on, float[2,3] t) { t = Tanh(h) }> }"""
    )
    name = model.graph.node[0].attribute[0].g.node[0].name = 'a "b"\n},\\ é'
    feed = {"x": normal(2, 3), "n": np.array(4), "unused": 0}
    profile = stopwatch(CheckOptions(), id).profile(saved(model, tmp_path), feed, TimingOptions(seconds=0))
    nodes = {node["operator"]: node for node in profile["nodes"]}
    assert (nodes["Tanh"]["name"], nodes["Tanh"]["calls"], nodes["Tanh"]["shape"]) == (name, 4, [2, 3])
    assert (nodes["Loop"]["calls"], profile["runs"]) == (1, 3)


def test_a_node_with_a_body_has_only_its_own_time(tmp_path):
    events = [
        ("Node", "a_kernel_time", 0, 5),
        ("Node", "b_kernel_time", 12, 3),
        ("Node", "if_kernel_time", 10, 7),
    ]
    lines = [
        f'{{"cat" : "{kind}","dur" :{length},"ts" :{start},"name" :"{name}","args" : {{}}}}'
        for kind, name, start, length in [*events, ("Session", "model_run", 0, 20)]
    ]
    (trace := tmp_path / "trace").write_text("[\n" + ",\n".join(lines) + "\n]\n")
    (run,) = read_trace(trace)
    assert {call.name: round(call.seconds * 1e6) for call in run} == {"a": 5, "b": 3, "if": 4}


def test_a_profile_adds_up_calls_and_takes_each_nodes_best_run():
    def run(first, second, third):
        calls = [("a", "Conv", first), ("a", "Conv", first), ("b", "Conv", second), ("c", "Relu", third)]
        return [NodeTime(*call, [1]) for call in calls]

    profile = summarize([run(9, 1, 5), run(1, 9, 9)])
    assert [tuple(item.values()) for item in profile["operators"]] == [
        ("Relu", 1, 5, 5 / 8),
        ("Conv", 2, 3, 3 / 8),
    ]
    shown = render(profile_blocks(profile, "m", limit=1))
    assert "best of 2 runs" in shown and "(2 others)" in shown and "37.5%" in shown
