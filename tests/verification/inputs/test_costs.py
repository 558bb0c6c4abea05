"""The runs of a check stay small, whatever the model makes of its sizes."""

import math

import numpy as np
import pytest

from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification import EQUAL, CheckOptions, InterfaceEdits, reference
from onnxfold.verification.check import CheckSetup
from onnxfold.verification.checker import Checker
from onnxfold.verification.inputs import edge_cases, search
from onnxfold.verification.inputs.edge_cases import LONG
from tests.support import normal, parse
from tests.verification.helpers import feeds, saved, verdict


def speech(frames, gain="one"):
    """Each token lasts about `frames` frames, as a layer decides."""
    text = f"""(float[1, T, 8] x, float[1, 8] voice) => (float[?, 8] y)
    <float one = {{1}}, float two = {{2}}, float zero = {{0}}, float frames = {{{frames}}}> {{
        v = Add(x, voice)  h = MatMul(v, w)  s = Sigmoid(h)
        t = ReduceSum<keepdims = 0>(s)  n = Mul(t, frames)
        r = Range(zero, n, one)  u = Unsqueeze(r, last)  p = MatMul(u, wide)  q = MatMul(p, narrow)
        y = Mul(q, {gain}) }}"""
    weights = {"w": normal(8, 2), "wide": normal(1, 64), "narrow": normal(64, 8), "last": np.array([1])}
    return parse(text, weights)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(reference, "_LIGHT_WEIGHTS", 0)
    monkeypatch.setattr(search, "_COSTLY_SECONDS", 1e-3)


@pytest.mark.usefixtures("large")
def test_a_model_that_predicts_long_results_gets_short_inputs():
    assert [feed["x"].shape[1] for feed in feeds(speech(1))] == [3, 6]
    costly = feeds(speech(50_000))
    assert [feed["x"].shape[1] for feed in costly] == [3, 2]
    assert all(np.abs(feed["voice"]).max() < 0.5 < np.abs(feed["x"]).max() for feed in costly)
    assert verdict(speech(50_000), speech(50_000, "two")).status == "mismatch"
    assert any("a long axis (layers before" in line for line in verdict(speech(50_000)).covered)


def test_later_candidates_load_no_probe_of_the_source_again(tmp_path, monkeypatch):
    def model(start):
        text = f"""(float[N, 64] x) => (float[N, 64] y) {{ {start}
            p = Mul(s, big)  q = Sin(p)  r = Mul(q, big)  y = Sin(r) }}"""
        return parse(text, {"a": np.float32(1.7), "aa": np.float32(2.89), "big": np.float32(3000)})

    source, other = model("t = Mul(x, a)  s = Mul(t, a)"), model("s = Mul(x, aa)")
    source.doc_string = "source"
    loads, load = [], OnnxRuntime.load
    monkeypatch.setattr(OnnxRuntime, "load", lambda *args: loads.append(args[1].doc_string) or load(*args))
    setup = CheckSetup(saved(source, tmp_path), CheckOptions(), InterfaceEdits(), EQUAL, False)
    with np.errstate():
        checker, path = Checker(setup, lambda _: None), saved(other, tmp_path, "b.onnx")
        verdicts = [checker.compare(path) for _ in range(2)]
        assert "source" in loads
        loads.clear()
        assert verdicts == [checker.compare(path)] * 2 and "region" in verdicts[0].reason
    assert "source" not in loads


def long_shapes(model, tmp_path):
    setup = CheckSetup(saved(model, tmp_path), CheckOptions(), InterfaceEdits(), EQUAL, True)
    edges = reference.Reference(setup, OnnxRuntime()).edge_cases
    return [edge.case.outputs["y"].shape for edge in edges if edge.kind == LONG]


@pytest.mark.usefixtures("large")
def test_the_long_axis_is_one_that_can_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(edge_cases, "_MOST_KEYS", 1)
    text = """(float[1, H, W] x) => (float[1, H, W] y) {
        s = Shape<start = 1, end = 2>(x)  i = Sub(s, eleven)  k = Abs(i)
        g = Gather(table, k)  y = Mul(x, g) }"""
    model = parse(text, {"eleven": np.array([11]), "table": normal(1)}, opset=15)
    assert long_shapes(model, tmp_path) == [(1, 11, 2053)]


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ("a, b, c, d, e, f", "1", "a, b, c, d, e, f"),
        ("a, b, c, d, e, f, g, h, i", "1", "a, b, c, d, e, f, g, h, i"),
        ("a, b, c, d, e, 1, 1, 1, 1", "f, g, h, i", "a, b, c, d, e, f, g, h, i"),
    ],
)
def test_many_dynamic_dims_get_small_sizes(first, second, joined, tmp_path):
    model = parse(f"(float[{first}] x, float[{second}] z) => (float[{joined}] y) {{ y = Add(x, z) }}")
    shapes = [(feed["x"] + feed["z"]).shape for feed in feeds(model)]
    assert all(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True))
    assert max(map(math.prod, [*shapes, *long_shapes(model, tmp_path)])) <= 1 << 20
