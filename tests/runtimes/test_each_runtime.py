"""One suite for every real runtime."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfold.probing.cases import X, case
from onnxfold.probing.run import probe
from onnxfold.runtimes import Usage
from onnxfold.runtimes.catalog import RUNTIMES
from onnxfold.runtimes.isolated import Isolated, Refusal
from onnxfold.settings.parsing import RUNTIME_NAMES
from onnxfold.target import load_target
from tests.commands import cli, reported, save, unrunnable_model
from tests.support import make_feed, normal, parse, run


def network():
    """Neither the inputs nor the outputs are in the order of their names, and one size is dynamic."""
    return parse(
        """(float[1,3,h,8] x, float[1,16,1,1] a) => (float[1,16,h,8] z, float[1,16,1,1] y) {
            c = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(x, w, b)
            i = Identity(c)
            r = Relu(i)
            z = Sub(r, a)
            y = GlobalAveragePool(z)
        }""",
        {"w": normal(16, 3, 3, 3), "b": normal(16)},
        opset=17,
        ir=8,
    )


def test_a_result_is_run_there(runtime):
    save(network(), "m.onnx", save_as_external_data=True, location="w.bin")
    ran, (report,) = reported("optimize", "m.onnx", "-o", "out/m.onnx", "--target", runtime)
    found = report["runtime"]
    assert ran.status == 0, ran.err
    assert (found["name"], found["status"], found["respelt"]) == (runtime, "right", [])
    assert found["error"] < 1e-4 and f"right in {runtime} {found['version']}" in ran.out
    assert Path("out/m.onnx.data").exists() == (runtime not in ("ncnn", "opencv-4"))
    assert {path.name for path in Path().iterdir()} == {"m.onnx", "w.bin", "out", "report.json"}


def test_it_works_on_after_a_refusal(runtime, tmp_path):
    model = network()
    feed = make_feed(model, h=6)
    with closing(Isolated(runtime, tmp_path, seconds=120)) as isolated:
        refused = isolated.run(
            save(unrunnable_model(), tmp_path / "bad.onnx"), Usage([{"x": normal(4)}], ["y"])
        )
        (got,) = isolated.run(save(model, tmp_path / "good.onnx"), Usage([feed], ["z", "y"]))
    assert isinstance(refused, Refusal) and refused.reason and not refused.exhausted
    for want, name in zip(run(model, feed), "zy", strict=True):
        np.testing.assert_allclose(got[name].reshape(want.shape), want, atol=1e-3)


@pytest.mark.parametrize("runtime", ["mnn"], indirect=True)
def test_bench_times_there(runtime):
    save(network(), "m.onnx")
    ran = cli("bench", "m.onnx", "--runtime", runtime, "--runs", 2, "--loads", 1, "--json")
    result = json.loads(ran.out)
    assert (result["runtime"], result["models"][0]["run"]["count"]) == (runtime, 2)
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("runtime", ["tract"], indirect=True)
def test_the_built_in_target_is_what_a_probe_finds(runtime):
    assert cli("probe", runtime, "-o", "tract.toml").status == 0
    ours, built_in = load_target("tract.toml"), load_target(runtime)
    assert ours.limits["GRU"] == built_in.limits["GRU"] and ours.allowed >= {"Conv", "GRU"}
    assert (ours.run_in, ours.quirks) == (runtime, built_in.quirks)


def test_a_probe_allows_only_what_is_right(faulty_tract):
    faulty_tract(Erf="crash", Tanh=1.05, Sigmoid=1.001)
    findings = probe("tract", print, [case(op, X) for op in ("Erf", "Relu", "Sigmoid", "Tanh")])
    Path("mine.toml").write_text(findings.text)
    assert [op for op in ("Erf", "Relu", "Sigmoid", "Tanh") if load_target("mine.toml").has(op)] == [
        "Relu",
        "Sigmoid",
    ]
    assert "tract 0.0.1 got 2 of 4" in findings.summary


@pytest.mark.parametrize("runtime", ["opencv-4"], indirect=True)
def test_the_other_opencv_does_not_count(runtime):
    save(network(), "m.onnx")
    ran, (report,) = reported("optimize", "m.onnx", "--target", "opencv")
    assert (ran.status, report["runtime"]["status"]) == (0, "not-run")
    assert "OpenCV 5 is not installed, but 4." in ran.err


def test_each_runtime_is_an_option_and_a_target():
    assert sorted(RUNTIME_NAMES) == sorted(RUNTIMES)
    for name in RUNTIMES:
        target = load_target(name)
        assert target.run_in == name and target.has("Conv") and not target.has("acme::Magic")


def test_external_weights_are_refused_where_they_cannot_be_read():
    onnx.save(network(), "m.onnx")
    ran = cli("optimize", "m.onnx", "--target", "opencv-4", "--weights", "external")
    assert ran.status == 2 and "needs its weights inline" in ran.err
