import multiprocessing
import os

import numpy as np
import pytest

from scripts import fuzz_graphs
from scripts.random_graphs import oracle
from scripts.random_graphs.feeds import LONG_ELEMENTS, implied_bounds
from scripts.random_graphs.oracle import Oracle, session
from scripts.random_graphs.trial import random_model, try_seed
from scripts.runtime_version import IS_OLD_RUNTIME
from tests.support import normal, parse

NUMBERS = {"tenth": 0.1, "ten": 10, "zero": 0, "one": 1, "nearly": 0.99999, "above": 1.0000002, "far": 1e4}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
CONSTANTS |= {"weight": normal(4, 4), "written": np.eye(4, dtype=np.float32)}
WHOLE = np.arange(256, dtype=np.float32).reshape(64, 4)


@pytest.mark.parametrize(
    ("seeds", "options"),
    [
        (range(100), {}),
        (range(100, 200), {}),
        (range(200, 300), {}),
        (range(300, 350), {"opset": 21 if IS_OLD_RUNTIME else 23}),
        (range(350, 400), {"enable": ["matmul-to-conv", "lower-qdq", "lower-batchnorm"]}),
        (range(80), {"for_tuning": True}),
    ],
)
def test_random_graphs_keep_their_outputs(seeds, options):
    outcomes = {seed: try_seed(seed, **options) for seed in seeds}
    assert {seed: outcome.fault for seed, outcome in outcomes.items() if outcome.fault} == {}
    assert sum(bool(outcome.rules) for outcome in outcomes.values()) > 0.7 * len(seeds)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="workers inherit the patch")
@pytest.mark.parametrize("crashing", ["source", "result"])
def test_only_a_crash_on_the_source_is_excused(monkeypatch, crashing):
    source = random_model(1)[0]

    def load(model, default_options=False):
        if model.graph.name == source.graph.name and (model == source) == (crashing == "source"):
            os._exit(134)
        return session(model, default_options)

    monkeypatch.setattr(oracle, "session", load)
    monkeypatch.setattr(fuzz_graphs, "Process", multiprocessing.get_context("fork").Process)
    outcomes = dict(fuzz_graphs.try_seeds(range(4), 2, {}))
    found = {seed: (o.source_crashed, bool(o.fault)) for seed, o in outcomes.items()}
    assert found == dict.fromkeys(range(4), (False, False)) | {
        1: (crashing == "source", crashing == "result")
    }


def model(body, opset=18):
    return parse(f"(float[N,4] x) => (float[?,?] y) {{ {body} }}", CONSTANTS, opset=opset)


def fault(source, result, x=WHOLE, opset=18, **options):
    source, result = model(source, opset), model(result, opset)
    (want,), (got,) = (session(each).run(None, {"x": x}) for each in (source, result))
    assert not np.allclose(want, got, rtol=1e-4, atol=1e-4)
    return Oracle(source, {"the feed": {"x": x}}, **options).fault_of(result)


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("y = Mul(x, ten)", "y = Mul(x, tenth)"),
        ("a = Div(x, above) b = Mul(a, above) y = Floor(b)", "a = Div(x, above) y = Floor(a)"),
        ("a = MatMul(x, written) y = Ceil(a)", "a = Mul(x, above) y = Ceil(a)"),
        ("a = Clip(x, zero, nearly) y = Floor(a)", "a = Clip(x, zero, one) y = Floor(a)"),
        (
            "m = MatMul(x, weight) a = Clip(m, zero, nearly) y = Floor(a)",
            "m = MatMul(x, weight) a = Clip(m, zero, one) y = Floor(a)",
        ),
    ],
)
def test_the_oracle_excuses_no_exact_value_that_crosses_a_step(source, result):
    assert fault(source, result).startswith("on the feed: off by")


def test_a_lowering_may_move_an_exact_value():
    assert not fault("a = Mul(x, one) y = Ceil(a)", "a = Mul(x, above) y = Ceil(a)", keeps_exact=False)


@pytest.mark.parametrize("opset", [13, 23])
def test_the_oracle_excuses_cancellation(opset):
    assert not fault("a = Add(x, far) y = Sub(a, far)", "y = Identity(x)", normal(64, 4), opset)


def test_the_oracle_excuses_a_step_that_a_learned_layer_meets_by_chance():
    body = "m = MatMul(x, weight) s = Mul(m, {}) f = Floor(s) y = Sub(s, f)"
    assert not fault(body.format("one"), body.format("above"), WHOLE * 999)


def test_the_oracle_reports_a_run_that_fails():
    result = model("s = Constant<value_ints=[0, -1]>() y = Reshape(x, s)")
    oracle = Oracle(model("y = Identity(x)"), {"some": {"x": WHOLE}, "none": {"x": WHOLE[:0]}})
    assert oracle.fault_of(result).startswith("on none: ")


def test_the_oracle_reports_what_only_default_options_break():
    """onnxruntime makes a Slice of a Gather and a Range, and the Slice reads -1 otherwise."""
    steps = "a = Constant<value_int=-1>() b = Constant<value_int=1>() n = Size(x) m = Min(n, b)"
    ranged = f"{steps} r = Range(a, m, b) y = Gather(x, r)"
    source = model("r = Constant<value_ints=[-1, 0]>() y = Gather(x, r)")
    found = Oracle(source, {"the feed": {"x": WHOLE}}).fault_of(model(ranged))
    assert found.startswith("on the feed with default options")


def test_bounds_are_worked_back_through_scales_and_shifts():
    graph = model("a = Div(x, ten) b = Sub(one, a) y = Clip(b, zero, ten)").graph
    assert implied_bounds(graph) == [-91, -90, 0, 10, 20, 21]


def test_long_feeds_stay_small():
    feeds = [random_model(seed)[1].get("a long axis") for seed in range(40)]
    sizes = [feed["x"].size for feed in feeds if feed]
    assert len(sizes) > 10 and min(sizes) >= 67 and max(sizes) <= LONG_ELEMENTS
