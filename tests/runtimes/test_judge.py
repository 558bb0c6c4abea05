"""What a run does about a runtime's faults. A stand-in has just the faults that each test needs."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfold.batch import cache
from onnxfold.pipeline import Options
from onnxfold.pipeline.respelling import Respeller
from onnxfold.pipeline.search import Candidate, Replay
from onnxfold.pipeline.selection import make_plan
from onnxfold.rewrite import Phase, Selected
from onnxfold.rewrite.registry import Pass
from onnxfold.runtimes import Usage
from onnxfold.runtimes.isolated import Isolated
from onnxfold.verification.elsewhere.distance import conformed
from onnxfold.verification.elsewhere.feeds import patterned
from tests.commands import cli, reported, save
from tests.support import normal, operators, parse

OUTPUT = Path("m.opt.onnx")


def chain(*steps, opset=20):
    """Each node is named by its operator and place, and reads the one before."""
    names = ["x", *(f"t{index}" for index in range(len(steps) - 1)), "y"]
    lines = [
        f'["{step.split("(")[0].lower()}{index}"] {names[index + 1]} = '
        + (step if "(" in step else f"{step}(_)").replace("_", names[index])
        for index, step in enumerate(steps)
    ]
    weights = {"w": normal(8, 8), "small": np.float32(0.01), "big": np.float32(40), "one": np.float32(1)}
    used = {name: array for name, array in weights.items() if any(f" {name})" in step for step in steps)}
    return parse(f"(float[n,8] x) => (float[n,8] y) {{ {' '.join(lines)} }}", used, opset=opset)


def optimized(model, *flags):
    save(model, "m.onnx")
    ran, (report,) = reported("optimize", "m.onnx", "--target", "tract", *flags)
    return ran, report


@pytest.mark.parametrize(("fault", "status"), [("name", "refused"), ("crash", "refused"), (1.1, "wrong")])
def test_a_node_without_another_spelling_is_named_and_nothing_is_written(faulty_tract, fault, status):
    faulty_tract(Atan=fault)
    ran, report = optimized(chain("Sin", "Atan", "Sinh"))
    assert (ran.status, report["runtime"]["status"], OUTPUT.exists()) == (4, status, False)
    assert [(item["node"], item["operator"]) for item in report["violations"]] == [("atan1", "Atan")]
    assert "tract 0.0.1" in ran.err and "Atan node 'atan1'" in ran.err and "--input-shape x:" in ran.err


def test_best_effort_writes_it_all_the_same(faulty_tract):
    faulty_tract(Atan="name")
    ran, report = optimized(chain("Atan"), "--best-effort")
    assert (ran.status, OUTPUT.exists(), len(report["violations"])) == (0, True, 1)
    assert "refused by tract" in ran.err


def test_a_wrong_operator_is_lowered_wherever_it_has_that_form(faulty_tract):
    faulty_tract(Celu=1.5)
    ran, report = optimized(chain("Celu", "Sin", "Celu"))
    assert (ran.status, report["runtime"]["status"], len(report["runtime"]["respelt"])) == (0, "right", 1)
    assert "Celu" not in operators(onnx.load(OUTPUT)) and "Did without Celu" in ran.out


def test_a_rewrite_that_only_makes_bad_neighbours_is_left_out(faulty_tract):
    faulty_tract(**{"Sin>Cos": 1.5})
    ran, report = optimized(chain("Sin", "Mul(_, one)", "Cos"))
    assert (ran.status, report["runtime"]["status"]) == (0, "right")
    assert operators(onnx.load(OUTPUT)) == ["Sin", "Mul", "Cos"]


def test_a_rule_for_a_quirk_is_found_without_being_known():
    respell = Pass("respell", Phase.LOWER, "")

    @respell.rule("Neg", exact=True)
    def negate_by_product(node, build):
        return build.op("Mul", node.inputs[0], np.float32(-1)) if build.target.has_quirk("c") else None

    options, replay = Options(only=("none",)), Replay(chain("Neg"), False)
    plan = make_plan(options)
    target = type(plan.target)("mine", quirks={**plan.target.quirks, **dict.fromkeys("abcde", False)})
    plan = plan._replace(passes=[Selected(respell)], target=target)
    model, log = replay.rewrite(plan)
    found = Respeller(Candidate(plan, model, log, None), replay, options).without(next(iter(model.graph)))
    assert [name for name in "abcde" if found.plan.target.has_quirk(name)] == ["c"]


def test_rounding_is_told_from_a_fault_that_the_output_hides(faulty_tract):
    model = chain("Sin", "Atan", "Mul(_, small)", "Exp")
    faulty_tract(Exp=1.003)
    ran, report = optimized(model)
    assert ran.status == 0 and "its own rounding" in ran.out
    assert report["runtime"]["error"] == pytest.approx(0.003, rel=0.1)
    faulty_tract(Atan=1.5)
    ran, report = optimized(model)
    assert ran.status == 4 and "inner tensor" in ran.err and report["violations"][0]["node"] == "atan1"


def test_a_fault_shows_behind_a_saturated_output(faulty_tract):
    faulty_tract(Atan=1.5)
    ran, report = optimized(chain("Atan", "Exp", "Sign"))
    assert ran.status == 4 and "inner tensor" in ran.err and report["violations"][0]["node"] == "atan0"


@pytest.mark.parametrize(
    ("faults", "blamed"),
    [
        ({"Sigmoid": ["Max", 4.2e-7]}, []),
        ({"Sigmoid": ["Max", 2e-6]}, ["Sigmoid"]),
        ({"Sigmoid": ["Max", 4.2e-7], "Atan": 3.0}, ["Atan"]),
    ],
)
def test_roundings_of_one_do_not_add_up_over_an_empty_mask(faulty_tract, faults, blamed):
    """tract's Sigmoid never goes below 4.2e-7, and a detector finds nothing in noise."""
    faulty_tract(**faults)
    body = "a = Atan(x) b = Sub(a, low) y = Sigmoid(b)"
    ran, report = optimized(
        parse(f"(float[320,320] x) => (float[320,320] y) {{ {body} }}", {"low": np.float32(25)})
    )
    assert (ran.status, [item["operator"] for item in report["violations"]]) == (4 * len(blamed), blamed)


def test_a_step_is_not_blamed_for_what_it_magnifies(faulty_tract):
    faulty_tract(Atan=1.005)
    ran, report = optimized(chain("Atan", "Mul(_, big)", "Floor", "Sin"))
    assert ran.status == 4 and report["violations"][0]["node"] == "atan0"


def test_a_hang_is_no_pass(faulty_tract):
    faulty_tract(Atan="hang")
    save(chain("Atan"), "m.onnx")
    with closing(Isolated("tract", Path.cwd(), seconds=60)) as isolated:
        isolated._seconds = 0.2
        assert isolated.run(Path("m.onnx").absolute(), Usage([{"x": normal(1, 8)}], ["y"])).exhausted


def test_verify_runs_the_second_model_there(faulty_tract):
    faulty_tract(Atan=1.003)
    save(chain("Sin", "Atan"), "m.onnx")
    assert "right in tract 0.0.1" in cli("verify", "m.onnx", "m.onnx", "--runtime", "tract").out
    ran = cli("verify", "m.onnx", "m.onnx", "--runtime", "tract", "--rtol", "1e-4")
    assert ran.status == 1 and "wrong in tract" in ran.err


def test_the_run_overrules_the_probe_but_not_the_user(faulty_tract):
    faulty_tract()
    model = parse("(float[2,3,3] x) => (float[2] y) { y = Det(x) }")
    assert optimized(model)[0].status == 0
    assert optimized(model, "--no-verify")[0].status == 4
    assert optimized(model, "--deny", "Det")[0].status == 4


def test_a_missing_runtime_is_said(monkeypatch, site):
    site({"tract.py": "raise ImportError('no such library')"})
    ran, report = optimized(chain("Atan"))
    assert (ran.status, report["runtime"]["status"], OUTPUT.exists()) == (0, "not-run", True)
    assert "not run in tract" in ran.err and "pip install 'onnxfold[tract]'" in ran.err
    assert optimized(chain("Atan"), "--strict")[0].status == 5
    assert optimized(parse("(float[2,3,3] x) => (float[2] y) { y = Det(x) }"))[0].status == 4
    monkeypatch.setitem(sys.modules, "tract", None)
    ran = cli("probe", "tract", "-o", "t.toml")
    assert (ran.status, Path("t.toml").exists()) == (5, False) and "pip install" in ran.err


def test_the_cache_notices_a_runtimes_version(site):
    def keys(version):
        site({"tract-0.dist-info/METADATA": f"Name: tract\nVersion: {version}\n"})
        cache._packages.cache_clear()
        return [cache.Keys().key_of(options) for options in (Options(), Options(target="tract"))]

    old, new = keys("0.1"), keys("0.2")
    cache._packages.cache_clear()
    assert old[0] == new[0] and old[1] != new[1]


def test_only_widths_and_unit_axes_are_forgiven():
    want = np.arange(6).reshape(1, 2, 3)
    same = conformed(want, want[0].astype(np.float32))
    assert (same.dtype, same.shape) == (want.dtype, want.shape)
    assert conformed(want, want.reshape(3, 2)).shape == (3, 2)
    assert conformed(want, want + 0.5).dtype != want.dtype


def test_patterns_tell_channels_apart_within_the_range_of_the_noise():
    noise = normal(1, 8, 32, 32)
    pattern = patterned(noise, np.random.default_rng(0))
    assert (pattern.min(), pattern.max(), pattern.dtype) == (noise.min(), noise.max(), noise.dtype)
    assert pattern.mean(axis=(2, 3)).std() > 5 * noise.mean(axis=(2, 3)).std()
