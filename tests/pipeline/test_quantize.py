"""`--quantize` from end to end. No test depends on a timing: it is either off or scripted."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.errors import OptionError
from onnxfold.pipeline import optimize_model
from onnxfold.pipeline.quantization import judge
from onnxfold.pipeline.quantization.knapsack import Totals, choose
from onnxfold.pipeline.quantization.messages import Failure
from onnxfold.pipeline.quantization.offers import Offer
from onnxfold.pipeline.quantization.probe import Probe
from onnxfold.pipeline.quantization.runner import Race, Runner
from onnxfold.pipeline.quantization.samples import shuffled
from onnxfold.pipeline.quantization.search import Search
from onnxfold.pipeline.quantization.sensitivity import attribute
from onnxfold.settings.layers import options_from
from onnxfold.verification import Check, RuntimeVerdict
from onnxfold.worker import WorkerLostError
from tests.commands import reported, save
from tests.support import normal, operators, parse, plain_session

UNTIMED = {"quantize": {"timing": False}}
WEIGHTS = {name: normal(128, 128, seed=seed) / 8 for seed, name in enumerate("uvw")}


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(tail="y = MatMul(d, w)", outputs="float[B,128] y", inputs="", **weights):
    body = "a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c)"
    return parse(f"(float[B,128] x{inputs}) => ({outputs}) {{ {body} {tail} }}", WEIGHTS | weights)


def feeds(count=8, shape=(16, 128), start=0):
    return [{"x": normal(*shape, seed=start + seed)} for seed in range(count)]


def quantize(model, data=None, verify=False, **options):
    result = onnxfold.optimize(model, quantize=True, data=data, passes=UNTIMED, verify=verify, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result.model, result.report["models"][0]


def forms_in(report):
    return {layer["weight"]: layer["form"] for layer in report["quantization"]["layers"]}


def errors_on(data, source, result, output=0):
    sessions = plain_session(source), plain_session(result)
    pairs = ([session.run(None, feed)[output] for session in sessions] for feed in data)
    return [np.linalg.norm(want - got) / np.linalg.norm(want) for want, got in pairs]


def assert_exact(report, why):
    assert report["quantization"] is report["accuracy"] is None
    (warning,) = report["warnings"]
    assert warning.startswith("--quantize wrote the exact model")
    assert why in warning


@pytest.mark.parametrize(("budget", "products"), [(0.05, {3}), (0.017, {1, 2}), (0.003, {0})])
def test_the_budget_is_spent_and_holds_on_other_samples(budget, products):
    result, report = quantize(network(), feeds(), max_error=budget, verify=True)
    assert operators(result).count("MatMulInteger") in products
    errors = errors_on(feeds(start=100), network(), result)
    assert 0 < np.mean(errors) <= budget
    assert max(errors) <= 1.5 * budget
    assert (report["status"], report["accuracy"]["samples"]) == ("verified", 4)
    (output,) = report["accuracy"]["outputs"]
    assert output["error"] == pytest.approx(
        np.mean(errors_on(shuffled(feeds())[1::2], network(), result)), rel=1e-3
    )
    layers = report["quantization"]["layers"]
    assert np.linalg.norm([layer["error"] for layer in layers]) == pytest.approx(output["error"], rel=0.3)
    assert report["check"]["largest_error"] < 1e-4  # The exact result had a check of its own.


def test_a_wrong_exact_rewrite_does_not_hide_in_the_budget():
    @onnxfold.rule("Relu", name="nearly-relu")
    def nearly_relu(node, build):
        return build.op("LeakyRelu", node.inputs[0], alpha=0.002)

    model = network("y = MatMul(a, w) z = Neg(b)", "float[B,128] y, float[B,128] z")
    result, report = quantize(model, feeds(), verify=True, max_error="5%", enable="nearly-relu")
    assert [item["pass_name"] for item in report["rolled_back"]] == ["nearly-relu"]
    assert {"Relu", "MatMulInteger"} <= set(operators(result))


def test_the_command_shows_the_figures_and_the_progress():
    Path("data").mkdir()
    for number, feed in enumerate(feeds()):
        np.savez(f"data/{number}.npz", **feed)
    Path("onnxfold.toml").write_text("version = 1\n[passes.quantize]\ntiming = false\n")
    source = save(network(), "m.onnx")
    ran, (report,) = reported("optimize", source, "--quantize", "--data", "data", "--max-error", "y:4%")
    assert ran.status == 0
    assert all(words in ran.out for words in ("Cosine", "Top-1", "int8-product", "4%", "did not use"))
    assert report["bytes_after"] == Path("m.opt.onnx").stat().st_size < 0.4 * report["bytes_before"]
    lines = []
    optimize_model(
        source,
        None,
        options_from({"quantize": True, "data": "data", "verify": False, "passes": UNTIMED}),
        lines.append,
    )
    assert any(line.endswith("s left") for line in lines)


def test_every_output_has_the_budget_unless_some_are_named():
    """The second output is what is left when a large sum cancels."""
    model = network("y = MatMul(d, w) e = MatMul(x, k) z = Sub(a, e)", "float[B,128] y, float[B,128] z",
                    k=WEIGHTS["u"] + normal(128, 128, seed=9) / 80)  # fmt: skip
    result, report = quantize(model, feeds(), max_error="3%", disable=["merge-siblings", "merge-layers"])
    assert forms_in(report)["u"] == "float16-storage"
    assert np.mean(errors_on(feeds(start=100), model, result, 1)) < 0.03
    _, report = quantize(model, feeds(), max_error="y:3%", disable=["merge-siblings", "merge-layers"])
    assert forms_in(report)["u"] == "int8-product"
    assert [output["budget"] for output in report["accuracy"]["outputs"]] == [0.03, None]


def test_samples_that_the_search_did_not_use_can_overrule_it():
    """On the unused samples, the first layer's output is a small rest of large terms."""
    left, values, right = np.linalg.svd(WEIGHTS["u"])
    values[-16:] = 0.05
    model, data = network(u=(left * values) @ right), feeds()
    for feed in shuffled(data)[1::2]:
        feed["x"] = feed["x"][:, :16] @ left[:, -16:].T
    result, _ = quantize(model, data, max_error="3%")
    assert max(errors_on(data, model, result)) < 0.03


def test_confident_samples_do_not_hide_the_error_on_unsure_ones():
    model = network("z = MatMul(d, w) y = Softmax(z)", "float[B,2] y", w=normal(128, 2))
    session, rows = plain_session(model), normal(400, 128)
    rows = rows[np.argsort(session.run(None, {"x": rows})[0].min(1))]
    confident, unsure = ([{"x": row[None]} for row in part] for part in (rows[150:158], rows[-8:]))
    result, _ = quantize(model, confident, max_error="1%")
    assert 0 < np.mean(errors_on(unsure, model, result)) < 0.015


def test_what_decides_a_length_stays_float():
    tail = """t = MatMul(x, k) m = ReduceMax<keepdims=0>(t) n = Ceil(m) z = Range(zero, n, one)
        y = MatMul(d, w)"""
    model = network(
        tail, "float[B,128] y, float[L] z", k=normal(128, 128), zero=np.float32(0), one=np.float32(1)
    )
    _, report = quantize(model, feeds(), max_error="5%", disable="merge-siblings")
    assert forms_in(report) == {"k": "float"} | dict.fromkeys("uvw", "int8-product")
    assert any("discrete step" in note for note in report["notes"])


def test_a_branch_that_no_sample_takes_stays_float():
    tail = """y = If<then_branch = t () => (float[B,128] p) { p = MatMul(d, w) },
        else_branch = e () => (float[B,128] q) { q = MatMul(d, k) }>(flag)"""
    data = [feed | {"flag": np.array(True)} for feed in feeds()]
    _, report = quantize(network(tail, inputs=", bool flag", k=normal(128, 128)), data, max_error="5%")
    assert (forms_in(report)["w"], forms_in(report)["k"]) == ("int8-product", "float")


@pytest.mark.parametrize(
    ("extra", "tail"),
    [
        (np.zeros((0, 128)), "t = MatMul(e, k) m = ReduceSum<keepdims=0>(t) y = Add(d, m) z = Neg(d)"),
        (np.zeros((16, 128)), "t = MatMul(e, k) y = Add(d, t) z = Neg(d)"),
        (
            np.zeros((0, 128)),
            "i = ArgMax<axis=1, keepdims=0>(e) t = Gather(k, i) y = Concat<axis=0>(d, t) z = Neg(d)",
        ),
        (np.zeros((16, 128)), "t = MatMul(d, k) g = Mul(t, e) y = Add(d, g) z = Neg(d)"),
        (normal(16, 128) / 99, "t = MatMul(e, k) s = Sub(t, high) z = Relu(s) y = Neg(d)"),
    ],
)
def test_a_layer_whose_error_no_sample_shows_stays_float(extra, tail):
    outputs = "float[N,128] y, float[M,128] z"
    model = network(tail, outputs, ", float[E,128] e", k=normal(128, 128), high=np.float32(3))
    data = [feed | {"e": extra.astype(np.float32)} for feed in feeds()]
    _, report = quantize(model, data, max_error="5%")
    assert forms_in(report) == {"u": "int8-product", "v": "int8-product", "k": "float"}
    assert any("no sample shows its error" in note for note in report["notes"])


def test_a_state_that_always_starts_at_zero_hides_no_error():
    tail = "s = Shape(x) h = ConstantOfShape(s) t = MatMul(h, w) e = Add(t, d) y = MatMul(e, w)"
    _, report = quantize(network(tail), feeds(), max_error="5%")
    assert forms_in(report)["w"] == "int8-product"


@pytest.mark.parametrize(
    ("flags", "floats"), [([True], {"k"}), ([False], {"u", "v", "w"}), ([True, False], set())]
)
def test_a_side_of_a_where_that_no_sample_takes_stays_float(flags, floats):
    tail = "p = MatMul(d, w) q = MatMul(x, k) y = Where(flag, p, q)"
    model = network(tail, inputs=", bool[B,1] flag", k=normal(128, 128, seed=9) / 8)
    data = [feed | {"flag": np.resize(flags, (16, 1))} for feed in feeds()]
    _, report = quantize(model, data, max_error="5%", disable="merge-siblings")
    assert {name for name, form in forms_in(report).items() if form == "float"} == floats


def test_zeros_give_an_npu_no_ranges():
    text = "(float[1,16,8,8] x, float[1,16,8,8] e) => (float[1,16,8,8] y) { a = Conv(e, u) y = Add(a, x) }"
    data = [feed | {"e": 0 * feed["x"]} for feed in feeds(8, (1, 16, 8, 8))]
    _, report = quantize(parse(text, {"u": normal(16, 16, 1, 1)}, opset=17), data, target="conv-npu")
    assert_exact(report, "only zeros")


def test_an_empty_first_sample_costs_no_int8_arithmetic():
    _, report = quantize(network(), feeds(1, (0, 128)) + feeds(), max_error="5%")
    assert set(forms_in(report).values()) == {"int8-product"}


def test_a_note_claims_no_timing_that_was_not_done():
    model = parse("(float[128] x) => (float[128] y) { y = MatMul(w, x) }", {"w": WEIGHTS["w"]})
    _, report = quantize(model, feeds(shape=(128,)), max_error="5%")
    assert [note.split(",")[0] for note in report["notes"]] == [
        "No layer has a form with int8 arithmetic here"
    ]


def test_random_operators_draw_alike():
    model = network("n = RandomNormalLike(d) e = Add(d, n) y = MatMul(e, w)")
    assert set(forms_in(quantize(model, feeds(), max_error="5%")[1]).values()) == {"int8-product"}


def test_without_data_only_float16_storage_is_vouched_for():
    _, report = quantize(network(), max_error="10%")
    assert set(forms_in(report).values()) == {"float16-storage"}
    assert report["accuracy"]["generated"]
    assert any("--data" in note and "x smaller and 2.0x faster" in note for note in report["notes"])
    assert_exact(quantize(network(), max_error="0.5%")[1], "needs real samples")


@pytest.mark.parametrize(("last", "form"), [("Identity", "int8-product"), ("Softmax", "float16-storage")])
def test_random_tokens_stand_in_for_text_unless_the_output_saturates(last, form):
    text = f"""(int64[B,T] ids) => (float[B,T,128] y) {{
        e = Gather(t, ids) r = Relu(e) h = MatMul(r, w) y = {last}(h) }}"""
    model = parse(text, {"t": normal(1200, 128), "w": WEIGHTS["w"]})
    _, report = quantize(model, max_error="5%", disable="fold-lookups")
    assert forms_in(report)["w"] == form


def test_one_batch_is_cut_into_samples_and_a_repeat_is_no_sample():
    assert quantize(network(), feeds(1, (64, 128)))[1]["accuracy"]["samples"] == 4
    _, report = quantize(network(), feeds(1, (1, 128)) * 8, max_error="10%")
    assert (report["accuracy"]["samples"], set(forms_in(report).values())) == (1, {"float16-storage"})


def test_if_nothing_fits_the_exact_model_is_written():
    result, report = quantize(network(), feeds(), max_error=1e-6, verify=True)
    assert report["status"] == "verified"
    assert_exact(report, "budget")
    assert result == onnxfold.optimize(network(), verify=False).model
    assert_exact(
        quantize(network(), [{"x": np.zeros((n, 128), np.float32)} for n in (1, 2, 3, 4)])[1], "zero"
    )
    assert_exact(quantize(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"))[1], "no float32 weights")


def test_an_npu_gets_static_pairs_throughout_or_the_exact_model():
    text = """(float[1,16,8,8] x) => (float[1,16,8,8] y) {
        a = Conv<pads=[1,1,1,1]>(x, u) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, v) y = Add(c, x) }"""
    model = parse(text, {"u": normal(16, 16, 3, 3) / 12, "v": normal(16, 16, 3, 3, seed=1) / 12}, opset=17)
    data = feeds(16, (1, 16, 8, 8))
    result, report = quantize(model, data, target="conv-npu", max_error="5%")
    assert Counter(operators(result)) == {
        "QuantizeLinear": 4,
        "DequantizeLinear": 6,
        "Conv": 2,
        "Relu": 1,
        "Add": 1,
    }
    assert set(forms_in(report).values()) == {"int8-static"}
    assert np.mean(errors_on(feeds(8, (1, 16, 8, 8), 100), model, result)) < 0.05
    assert_exact(quantize(model, data, target="conv-npu", max_error="0.5%")[1], "Q/DQ throughout costs")
    assert_exact(quantize(model, target="conv-npu")[1], "--data")


def test_a_target_without_quantization_gets_storage():
    _, report = quantize(network(), feeds(), target="float-only", max_error="5%")
    assert set(forms_in(report).values()) == {"int8-storage"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_error": "why:2%"}, "no output 'why'"),
        ({"max_error": 2}, "such as 2% or 0.02"),
        ({"max_error": "0%"}, "above 0"),
        ({"fp16": True}, "cannot go with --fp16"),
        ({"passes": {"quantize": {"forms": ["int8-prodcut"]}}}, "int8-product"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(OptionError, match=words):
        onnxfold.optimize(network(), quantize=True, verify=False, **options)


class SameProcess:
    """Stands in for the search's worker, so that its timing can be scripted."""

    def __init__(self, factory, job, *_):
        self._search = Search(job, id)

    def ask(self, method, *args, on_note):
        return getattr(self._search, method)(*args)

    def close(self):
        pass


@pytest.mark.parametrize(
    ("layer", "whole", "form"),
    [
        (2.0, [1.5], "int8-product"),
        (1.0, [0.99], "int8-storage"),
        (2.0, [0.99, 1.0], "int8-storage"),
        (2.0, [0.8, 0.8, 1.0], "float16-storage"),
        (2.0, [0.8, 0.8, 0.7], None),
    ],
)
def test_a_slower_model_is_never_written(monkeypatch, layer, whole, form):
    speedups = list(whole)
    monkeypatch.setattr(judge, "Worker", SameProcess)
    monkeypatch.setattr(Runner, "race", lambda *_: [Race(layer, layer, 1e-5 * (layer - 1))])
    monkeypatch.setattr(judge.Quantizer, "_speedup", lambda *_: speedups.pop(0))
    with np.errstate():
        result = onnxfold.optimize(
            network(), quantize=True, data=feeds(), max_error="5%", tune=False, verify=False
        )
    (report,) = result.report["models"]
    assert not speedups
    if form is None:
        assert_exact(report, "ran at 0.70 times")
        assert operators(result.model) == operators(network())
    else:
        assert (set(forms_in(report).values()), report["quantization"]["speedup"]) == ({form}, whole[-1])


@pytest.mark.parametrize("timing", [True, False])
@pytest.mark.parametrize(
    ("product", "dtype", "shapes"),
    [
        ("w = MatMul(p, q)", np.float32, [(128, 32), (32, 128)]),
        ("w = Gemm<transB=1>(p, q)", np.float32, [(128, 32), (128, 32)]),
        ("t = Transpose(p) w = MatMul(t, q)", np.float32, [(32, 128), (32, 128)]),
        ("s = Cast<to=1>(p) t = Cast<to=1>(q) w = MatMul(s, t)", np.float16, [(128, 32), (32, 128)]),
        ("t = Conv(p, q) w = Flatten(t)", np.float32, [(128, 32, 1, 1), (128, 32, 1, 1)]),
    ],
)
def test_a_product_of_two_weights_gets_no_int8_arithmetic(monkeypatch, timing, product, dtype, shapes):
    """Winograd's form leaves such products, which a runtime computes as it loads."""
    monkeypatch.setattr(judge, "Worker", SameProcess)
    monkeypatch.setattr(Runner, "race", lambda _, sessions, *__: [Race(2, 2, 1e-5)] * (len(sessions) - 1))
    monkeypatch.setattr(judge.Quantizer, "_speedup", lambda *_: 1.5)
    p, q = (normal(*shape, seed=seed).astype(dtype) / 8 for seed, shape in enumerate(shapes))
    body = f"a = MatMul(x, u) b = Relu(a) {product} y = MatMul(b, w)"
    model = parse(f"(float[B,128] x) => (float[B,128] y) {{ {body} }}", {"u": WEIGHTS["u"], "p": p, "q": q})
    options = {"passes": {"quantize": {"timing": timing}}, "only": "merge-constants", "tune": False}
    with np.errstate():
        result = onnxfold.optimize(model, quantize=True, data=feeds(), max_error="5%", **options)
    forms = Counter(forms_in(result.report["models"][0]).values())
    assert forms == {"int8-product": 1, "int8-storage": 2}
    assert np.mean(errors_on(feeds(start=100), model, result.model)) < 0.05


def test_a_form_that_the_runtime_refuses_gives_way_to_a_plainer_one(monkeypatch):
    def run_in(self, name, path, locate, lossy):
        is_refused = "MatMulInteger" in operators(onnx.load(path))
        return RuntimeVerdict(name, "refused" if is_refused else "right", "")

    monkeypatch.setattr(Check, "run_in", run_in)
    _, report = quantize(network(), feeds(), verify=True, max_error="5%", target="onnxruntime")
    assert (set(forms_in(report).values()), report["runtime"]["status"]) == ({"int8-storage"}, "right")


def test_it_includes_tune_and_shrink_unless_told_otherwise():
    options = options_from({"quantize": True})
    assert (options.tune, options.shrink) == (True, True)
    options = options_from({"shrink": False}, {"quantize": True, "passes": UNTIMED})
    assert (options.tune, options.shrink) == (False, False)
    halves = {name: weight.astype(np.float16).astype(np.float32) for name, weight in WEIGHTS.items()}
    result, report = quantize(network(**halves), feeds(), max_error="0.6%")
    assert set(forms_in(report).values()) == {"float", "int8-storage"}
    assert result.ByteSize() < 0.46 * network().ByteSize()


@pytest.mark.parametrize("kinds", ["abababab", "aabbaabb", "aaaabbbb", "abababababa"])
def test_the_search_and_its_judge_each_see_every_kind_of_sample(kinds):
    order = shuffled(list(kinds))
    assert sorted(order) == sorted(kinds)
    assert set(order[::2]) == set(order[1::2]) == {"a", "b"}


def test_few_trials_find_the_one_sensitive_layer():
    true = {f"w{number}": 5.0 if number == 77 else 0.0001 for number in range(200)}
    trials = []

    def load_of(names):
        trials.append(names)
        return sum(true[name] for name in names)

    loads = attribute({name: at % 4 for at, name in enumerate(true)}, sum(true.values()), {}, load_of, 30)
    assert loads == pytest.approx(true)
    assert len(trials) <= 30


def test_a_large_offer_that_does_not_fit_leaves_room_for_small_ones():
    offers = {"big": {"fine": Offer(400), "coarse": Offer(600)}, "small": {"coarse": Offer(10)}}
    loads = {("big", "fine"): 0.01, ("big", "coarse"): 2.0, ("small", "coarse"): 0.5}
    assert choose(offers, loads, Totals(1000, 1), 1.0) == {"big": "fine", "small": "coarse"}
    assert choose(offers, loads, Totals(1000, 1), 2.2) == {"big": "coarse"}


def test_a_search_that_was_killed_is_no_final_answer(monkeypatch):
    def killed(*_):
        raise WorkerLostError("the worker was killed", "SIGKILL")

    monkeypatch.setattr(judge.Quantizer, "_start", killed)
    _, report = quantize(network(), feeds(), verify=True, tune=False)
    assert_exact(report, "was killed")
    assert report["check"]["cut_short"]


@pytest.mark.parametrize("opset", [11, 18])
def test_the_samples_show_which_channels_are_loud_though_one_row_is_huge(opset):
    loudness = np.resize(np.float32([10, 1, 1, 1]), 128)
    weights = {"w": WEIGHTS["w"] / loudness[:, None]}
    model = parse("(float[B,128] x) => (float[B,128] y) { y = MatMul(x, w) }", weights, opset=opset)
    data = [{"x": feed["x"] * loudness / 8} for feed in feeds()]
    for feed in data:
        feed["x"][0, 1], feed["x"][1] = 1e4, 0
    result, report = quantize(model, data, max_error="10%")
    assert forms_in(report) == {"w": "int8-product"}
    (name,) = (node.input[1] for node in result.graph.node if node.op_type == "Mul" and node.input[0] == "x")
    (factors,) = (onnx.numpy_helper.to_array(each) for each in result.graph.initializer if each.name == name)
    assert factors[::4].max() < factors[2::4].min() / 4


def test_after_three_misses_float16_storage_is_left(monkeypatch):
    prove = Search.prove

    def strict(self, path):
        has_int8 = any(
            tensor.data_type == onnx.TensorProto.INT8 for tensor in onnx.load(path).graph.initializer
        )
        return Failure("too far off", 1.01) if has_int8 else prove(self, path)

    monkeypatch.setattr(judge, "Worker", SameProcess)
    monkeypatch.setattr(Search, "prove", strict)
    with np.errstate():
        assert set(forms_in(quantize(network(), feeds(), max_error="5%")[1]).values()) == {"float16-storage"}


def test_layers_whose_loads_were_underrated_are_measured_again(monkeypatch):
    """The first estimate hides the one layer that breaks the budget."""
    find_loads = Probe.find_loads

    def misled(self, *args):
        find_loads(self, *args)
        self.loads = dict.fromkeys(self.loads, 1e-6)

    monkeypatch.setattr(judge, "Worker", SameProcess)
    monkeypatch.setattr(Probe, "find_loads", misled)
    tail = "y = MatMul(d, w) e = MatMul(x, k) z = Sub(a, e)"
    model = network(tail, "float[B,128] y, float[B,128] z", k=WEIGHTS["u"] + normal(128, 128, seed=9) / 80)
    with np.errstate():
        _, report = quantize(model, feeds(), max_error="3%", disable=["merge-siblings", "merge-layers"])
    assert forms_in(report) == dict.fromkeys("uk", "float16-storage") | dict.fromkeys("vw", "int8-product")
