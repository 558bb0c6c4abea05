"""The choices of --tune, on a clock that the tests set: a model takes the sum of its operators' prices."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onnxfold.pipeline import speed
from onnxfold.pipeline.quantization.judge import Quantizer
from onnxfold.pipeline.speed import Baseline
from onnxfold.pipeline.tuning import contest
from onnxfold.report.speed import config_lines
from onnxfold.rewrite.registry import PASSES
from onnxfold.verification import Check, RuntimeVerdict, Verdict
from onnxfold.verification.check import Sample
from onnxfold.verification.speed import Speed, Speedometer, UntimedError
from onnxfold.verification.timing import Race
from tests.commands import cli, reported, save, unrunnable_model
from tests.support import normal, operators, parse

AUDIO = parse(
    "(float[N,32,L] x) => (float[N,32,?] y) { a = Identity(x) c = Conv(a, w, b) y = Relu(c) }",
    {"w": normal(32, 32, 3), "b": normal(32)},
)
FIXED = ("--input-shape", "x:-1,32,20")
SQUARES = {name: normal(8, 8, seed=seed) for seed, name in enumerate("uvw")}
SIBLINGS = parse(
    """(float[2,8] x) => (float[2,8] y) {
    a = MatMul(x, v) b = MatMul(x, w) c = MatMul(x, u) y = Sum(a, b, c) }""",
    SQUARES,
)
MOBILE = parse(
    "(float[1,2,4,4] x) => (float[1,2,2,2] y) { a = Conv(x, v) r = Relu(a) y = Conv(r, w) }",
    {"v": normal(6, 2, 1, 1), "w": normal(2, 6, 3, 3)},
)


def faster_when_padded(gain):
    return lambda model: gain * all(16 not in tensor.dims for tensor in model.graph.initializer)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """Each node costs 1, unless `prices` or `extra` say more. `drifts` are by operator, too."""
    clock = SimpleNamespace(prices={}, drifts={}, extra=lambda model: 0, profile=None)

    def measure(path):
        model = onnx.load(path)
        ops = operators(model)
        seconds = 10 + sum(clock.prices.get(op, 1) for op in ops) + clock.extra(model)
        return seconds, sum(clock.drifts.get(op, 0) for op in ops)

    def compare(self, first, second, *_):
        times, drifts = zip(measure(first), measure(second), strict=True)
        return Speed([Race(times[0] / times[1], times, drifts, "abacus", "wall")] * 3)

    monkeypatch.setattr(Speedometer, "compare", compare)
    monkeypatch.setattr(Speedometer, "profile", lambda *_: clock.profile)
    monkeypatch.setattr(Baseline, "_own_samples", lambda _: [Sample({}, {})])  # Spares a worker.
    return clock


def tuned(model, *flags, status=0, verify=False):
    save(model, "m.onnx")
    ran, (report,) = reported("optimize", "m.onnx", "--tune", *flags, *([] if verify else ["--no-verify"]))
    assert ran.status == status, ran.err
    trials = (report["tuning"] or {}).get("trials", [])
    outcomes = {trial["alternative"]: trial["outcome"] for trial in trials}
    return SimpleNamespace(
        ran=ran, report=report, outcomes=outcomes, config=(report["tuning"] or {}).get("config")
    )


def assert_reproduced(run, *flags):
    """The config that the terminal shows is enough."""
    lines = config_lines(run.config)
    assert "\n".join(lines) in "\n".join(line.rstrip() for line in run.ran.out.splitlines())
    Path("again.toml").write_text("\n".join(lines))
    ran, (report,) = reported(
        "optimize", "m.onnx", "-o", "again.onnx", "--config", "again.toml", "--no-verify", *flags
    )
    assert (ran.status, report["speed"]) == (0, None)
    assert Path("again.onnx").read_bytes() == Path("m.opt.onnx").read_bytes()


def test_the_winner_is_verified_and_its_config_gives_the_same_file(clock):
    clock.prices = {"Conv": 100}
    run = tuned(AUDIO, verify=True)
    assert run.config == {
        "tune": False,
        "enable": ["conv-to-gemm"],
        "passes": {"conv-to-gemm": {"max-positions": 0}},
    }
    assert (run.report["status"], run.outcomes["conv-to-2d"]) == ("verified", "no gain")
    assert run.report["speed"]["speedup"] > 5 and "small sizes" in run.ran.out
    assert_reproduced(run)


def test_the_winner_is_checked_once(clock, monkeypatch):
    checked = []
    monkeypatch.setattr(
        Check, "compare", lambda _, path: checked.append(path.read_bytes()) or Verdict("verified", "")
    )
    clock.prices = {"Conv": 100}
    tuned(AUDIO, verify=True)
    assert len(checked) == 2 and checked[1] == Path("m.opt.onnx").read_bytes()


def test_a_winner_that_the_targets_runtime_gets_wrong_is_dropped(clock, monkeypatch):
    def run_in(self, runtime, path, *_, **__):
        return RuntimeVerdict(runtime, "wrong" if "MatMul" in operators(onnx.load(path)) else "right", "")

    monkeypatch.setattr(Check, "run_in", run_in)
    clock.prices = {"Conv": 100}
    run = tuned(AUDIO, "--target", "onnxruntime", verify=True)
    assert (run.outcomes["conv-to-gemm, max-positions = 0"], run.report["runtime"]["status"]) == (
        "refused",
        "right",
    )


def test_real_timing_gives_a_config_that_reproduces_whatever_won():
    np.savez("feed.npz", x=normal(2, 32, 9))
    run = tuned(AUDIO, "--data", "feed.npz", "--disable", "conv-to-gemm,pad-channels", "--report", "r.html")
    found = run.report["speed"]
    assert found["inputs"] == [{"x": [2, 32, 9]}] and found["runtime"].startswith("onnxruntime")
    assert any("Conv" in item["operator"] for item in found["profile_before"]["operators"])
    assert "conv-to-2d" in run.outcomes and "tune = false" in Path("r.html").read_text()
    assert_reproduced(run)


def test_a_default_pass_is_dropped_where_it_costs_time(clock):
    assert tuned(SIBLINGS).outcomes == {"without merge-siblings": "slower"}
    clock.prices = {"Split": 5}
    run = tuned(SIBLINGS)
    assert run.config == {"tune": False, "disable": ["merge-siblings"]}
    assert_reproduced(run)


def test_the_source_stays_where_all_else_is_slower(clock):
    clock.prices = {"Identity": -5}
    run = tuned(AUDIO)
    assert run.config["only"] == ["none"] and run.report["speed"]["speedup"] == 1
    assert_reproduced(run)


def test_a_close_loser_meets_the_next_winner(clock):
    def together(model):
        names = {node.op_type for node in model.graph.node}
        is_row = any(len(tensor.dims) == 4 for tensor in model.graph.initializer)
        return 1000 - ("Split" not in names) * (100 + 200 * is_row)

    model = parse(
        """(float[2,8,L] x, float[2,8] z) => (float[2,8,?] y, float[2,8] s) {
        y = Conv(x, k) a = MatMul(z, v) b = MatMul(z, w) c = MatMul(z, u) s = Sum(a, b, c) }""",
        {"k": normal(8, 8, 3), **SQUARES},
    )
    clock.extra = together
    assert tuned(model).config == {"tune": False, "disable": ["merge-siblings"], "enable": ["conv-to-2d"]}


def test_forms_that_harm_other_runtimes_are_offered_unless_the_user_or_a_target_decides(clock):
    model = parse(
        """(float[2,8] x) => (float[2,8] y) {
        a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six) }""",
        {"zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)},
        opset=11,
    )
    run = tuned(model)
    assert run.config == {"tune": False, "portable": False}
    assert operators(onnx.load("m.opt.onnx")) == ["HardSigmoid", "Mul"]
    assert_reproduced(run)
    for flags in (["--portable"], ["--target", "float-only"], ["--deny", "Erf"]):
        assert not tuned(model, *flags).outcomes and "Clip" in operators(onnx.load("m.opt.onnx"))


def test_passes_that_the_user_listed_stay_though_the_source_is_faster(clock):
    clock.prices = {"Identity": -5}
    assert "only" not in tuned(AUDIO, "--only", "remove-no-ops").config
    assert "Identity" not in operators(onnx.load("m.opt.onnx"))


@pytest.mark.parametrize(("gain", "outcome"), [(100, "kept"), (2, "refused")])
def test_under_quantize_speed_may_buy_size(clock, gain, outcome):
    clock.extra = faster_when_padded(gain)
    assert tuned(MOBILE, "--quantize", "--max-error", "1e-6").outcomes["pad-channels"] == outcome


def test_nothing_is_timed_for_a_device_that_wants_static_pairs():
    run = tuned(AUDIO, "--input-shape", "x:1,32,20", "--quantize", "--target", "conv-npu")
    assert run.report["tuning"] is run.report["speed"] is None


def test_once_the_time_is_up_one_failed_check_ends_the_checking(clock, monkeypatch):
    now, checked = [0], []

    def compare(self, path):
        checked.append(operators(onnx.load(path)))
        if checked[-1] == checked[0]:
            return Verdict("verified", "")
        now[0] += 1000
        return Verdict("mismatch", "they differ")

    monkeypatch.setattr(contest, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Check, "compare", compare)
    clock.prices = {"Conv": 100, "MatMul": -40}
    clock.extra = lambda model: 50 * all(len(each.dims) < 4 for each in model.graph.initializer)
    run = tuned(AUDIO, verify=True)
    assert len(checked) == 2 and run.config == {"tune": False}
    assert "the time was up, and a faster choice had failed" in run.report["tuning"]["trials"][0]["reason"]


@pytest.mark.parametrize(("flags", "races"), [((), 1), (("--min-speedup", 1), 3)])
def test_a_slow_model_races_its_source_once_unless_a_gate_depends_on_it(monkeypatch, flags, races):
    asked, ticks = [], iter(range(0, 10**6, 100))

    def ask(self, method, *_, seconds):
        asked.append(method)
        return Race(1, (1, 1), (0, 0), "abacus", "wall") if method == "race" else None

    monkeypatch.setattr(speed, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    monkeypatch.setattr(Speedometer, "_ask", ask)
    monkeypatch.setattr(Baseline, "_own_samples", lambda _: [Sample({}, {})])
    run = tuned(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), "--portable", *flags)  # No trials.
    assert (asked.count("race"), "profile" in asked) == (races, races > 1)
    assert ("one race" in run.ran.out) == (races == 1)


def test_a_timing_that_fails_is_not_repeated(clock):
    attempts = []

    def extra(model):
        attempts.append(model)
        raise UntimedError("it did not finish")

    clock.extra = extra
    run = tuned(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"))
    assert len(attempts) == 1 and "it did not finish" in run.ran.err


def test_what_the_user_chose_stays(clock):
    clock.prices = {"Conv": 100, "Split": 100}
    assert "enable" not in tuned(AUDIO, "--disable", "conv-to-gemm").config
    assert tuned(SIBLINGS, "--enable", "merge-siblings").config.keys() <= {"tune", "only"}


def test_budgets_targets_and_shrinking_limit_the_choice(clock):
    clock.prices = {"Conv": 100}
    assert tuned(AUDIO, *FIXED).config["enable"] == ["conv-to-gemm"]
    for flags in (["--max-nodes", 2], ["--deny", "MatMul"]):
        assert tuned(AUDIO, *FIXED, *flags).config == {"tune": False}
    clock.extra = faster_when_padded(100)
    assert tuned(MOBILE).config["enable"] == ["pad-channels"]
    for flags in (["--max-bytes", "1kB"], ["--shrink"]):
        assert tuned(MOBILE, *flags).config == {"tune": False}


def test_the_opset_rises_only_as_far_as_a_target_allows(clock):
    clock.extra = lambda model: 100 - 4 * model.opset_import[0].version
    assert "opset" not in tuned(SIBLINGS).config
    Path("device.toml").write_text("version = 2\nmax_opset = 21\n")
    assert tuned(SIBLINGS, "--target", "device.toml").config["opset"] == 20
    assert "opset" not in tuned(SIBLINGS, "--target", "device.toml", "--opset", 19).config


def test_a_wrong_winner_gives_way_to_the_next(clock, monkeypatch):
    (rule,) = PASSES["conv-to-gemm"].rules

    def wrong(node, build):
        result = rule.function(node, build)
        return result and build.op("Neg", result)

    monkeypatch.setattr(PASSES["conv-to-gemm"], "rules", [rule._replace(function=wrong)])
    clock.prices, clock.extra = {"Conv": 100}, lambda model: 50 * ("Unsqueeze" not in operators(model))
    model = parse(
        "(float[N,32,20] x) => (float[N,32,18] y) { y = Conv(x, w, b) }",
        {"w": normal(32, 32, 3), "b": normal(32)},
    )
    run = tuned(model, verify=True)
    assert (run.outcomes["conv-to-gemm"], run.config["enable"]) == ("refused", ["conv-to-2d"])
    assert (run.report["status"], run.report["rolled_back"]) == ("verified", [])


def test_kernels_that_move_the_outputs_further_are_refused(clock):
    clock.prices, clock.drifts = {"Conv": 100}, {"Conv": 0.1, "MatMul": 0.2}
    assert "enable" not in tuned(AUDIO).config
    clock.drifts["MatMul"] = 0.12
    assert tuned(AUDIO).config["enable"] == ["conv-to-gemm"]


def test_convs_that_take_little_time_are_left(clock):
    clock.prices = {"Conv": 100}
    clock.profile = {"nodes": [], "operators": [{"operator": "FusedConv", "share": 0.03}]}
    assert not tuned(AUDIO).outcomes


@pytest.mark.parametrize(
    ("share", "raced"),
    [(0.01, ["fold-scales"]), (0.5, ["fold-scales", "merge-siblings"]), (0.9, ["merge-siblings"])],
)
def test_the_share_of_the_products_decides_which_passes_are_dropped(clock, share, raced):
    model = parse(
        """(float[2,8] x) => (float[2,8] y, float[2,8] z) {
        a = MatMul(x, v) b = MatMul(x, w) c = MatMul(x, u) y = Sum(a, b, c)
        r = Relu(x) m = Mul(r, k) z = Mul(m, k) }""",
        SQUARES | {"k": np.float32(3)},
    )
    kernels = {"FusedMatMul": share, "Split": 0.01, "Mul": 0.99 - share}
    clock.profile = {"nodes": [], "operators": [{"operator": k, "share": v} for k, v in kernels.items()]}
    assert sorted(tuned(model).outcomes) == [f"without {name}" for name in raced]


def test_trials_end_with_their_time(clock, monkeypatch):
    clock.prices, ticks = {"Conv": 100}, iter(range(0, 10**6, 10))
    monkeypatch.setattr(contest, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    run = tuned(AUDIO, "--tune-seconds", 5)
    assert set(run.outcomes.values()) == {"untried"} and run.config == {"tune": False}
    assert "--tune-seconds gives more" in run.ran.out


def test_an_alternative_that_does_not_run_costs_only_its_trial(clock):
    def extra(model):
        if "Unsqueeze" in operators(model):
            raise UntimedError("the runtime crashed")
        return 0

    clock.prices, clock.extra = {"Conv": 100}, extra
    run = tuned(AUDIO)
    assert (run.outcomes["conv-to-2d"], run.config["enable"]) == ("refused", ["conv-to-gemm"])


def test_a_model_that_cannot_be_timed_is_written_unless_a_speed_is_demanded():
    assert "could not time" in tuned(unrunnable_model()).ran.err
    Path("m.opt.onnx").unlink()
    assert "cannot be shown" in tuned(unrunnable_model(), "--min-speedup", 1, status=4).ran.err
    assert not Path("m.opt.onnx").exists()


def test_min_speedup_is_a_budget(clock):
    clock.prices = {"Identity": 12}
    save(AUDIO, "m.onnx")
    ran, (report,) = reported("optimize", "m.onnx", "--no-verify", "--min-speedup", "2.1x")
    assert (ran.status, report["status"], report["tuning"]) == (4, "gate-failed", None)
    assert report["violations"][0]["source"] == "min-speedup" and "runs 2.00x as fast" in ran.err
    assert not Path("m.opt.onnx").exists()
    assert cli("optimize", "m.onnx", "--no-verify", "--min-speedup", 2).status == 0
    assert cli("optimize", "m.onnx", "--min-speedup", 0).status == 2


def test_bench_has_the_budget_and_a_profile():
    save(AUDIO, "m.onnx")
    once = ("--runs", 1, "--loads", 1, "--seconds", 0)
    ran = cli(
        "bench", "m.onnx", "m.onnx", *once, "--profile", "--level", "none", "--min-speedup", 1e9, "--json"
    )
    profile = json.loads(ran.out)["models"][1]["profile"]
    assert ran.status == 4 and {item["operator"] for item in profile["nodes"]} == {"Identity", "Conv", "Relu"}
    assert cli("bench", "m.onnx", "--min-speedup", 1).status == 2


@pytest.mark.parametrize(
    ("price", "drift", "outcome"), [(1, 0.001, "refused"), (900, 0.001, "kept"), (1, 0.03, "kept")]
)
def test_under_quantize_winograd_gives_way_to_int8_that_is_faster_and_fits(
    clock, monkeypatch, price, drift, outcome
):
    text = "(float[1,128,64] x) => (float[1,128,60] y) { c = Conv(x, w) y = Relu(c) }"
    model = parse(text, {"w": normal(128, 128, 5)})
    clock.extra = lambda model: 1000 * (operators(model).count("Conv") == 1)
    clock.prices, clock.drifts = {"MatMulInteger": price}, {"MatMulInteger": drift}
    monkeypatch.setattr(Quantizer, "_judge", lambda *_: None)
    np.savez("x.npz", x=normal(1, 128, 64))
    flags = "--quantize", "--data", "x.npz", "--disable", "conv-to-gemm"
    assert tuned(model, *flags).outcomes["winograd-conv"] == outcome
