"""What the check leaves out to save time must hide no fault."""

import numpy as np
import pytest

from onnxfold.runtimes import RunError
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification import EQUAL, CheckOptions, InterfaceEdits, reference
from onnxfold.verification.check import AT_ONCE, CheckSetup
from onnxfold.verification.checker import Checker
from onnxfold.verification.compare import candidate, default_session, long_sums, parts
from onnxfold.verification.inputs import edge_cases, search
from onnxfold.verification.probes import cost
from onnxfold.verification.probes.model import ModelUnderTest
from onnxfold.verification.tolerance import Tolerances
from tests.support import normal, parse
from tests.verification.helpers import feeds, saved, status, verdict

NUMBERS = {
    name: np.float32(number)
    for name, number in {"a": 1.7, "b": 2.3, "ab": 3.91, "big": 3000, "zero": 0, "one": 1, "top": 9}.items()
}
EXACT, FOLDED = "t = Mul(x, a)  s = Mul(t, b)", "s = Mul(x, ab)"


def checker_of(source, folder, announce=lambda _: None):
    return Checker(
        CheckSetup(saved(source, folder), CheckOptions(), InterfaceEdits(), EQUAL, False), announce
    )


def test_a_step_is_not_untouched_if_one_model_has_frozen_its_input():
    body = "=> (float[N, 64] y) { g = Greater(x, k)  y = Cast<to = 1>(g) }"
    source = parse(f"(float[N, 64] x, float[64] k) {body}")
    frozen = parse(f"(float[N, 64] x) {body}", {"k": normal(64)})
    assert status(source, frozen, data={"x": normal(2, 64), "k": normal(64, seed=1)}) == "mismatch"


def test_a_weight_in_the_model_may_still_name_a_file_that_it_once_lay_in(monkeypatch):
    monkeypatch.setattr(edge_cases, "_AFFORDABLE_SECONDS", 0)
    model = parse(
        "(float[N, 4] x) => (float[N, 4096] y) { h = MatMul(x, v)  y = MatMul(h, w) }",
        {"v": normal(4, 4), "w": normal(4, 4096)},
    )
    model.graph.initializer[0].external_data.add(key="location", value="gone.data")
    assert status(model) == "verified"


def chaotic_and_plain(start, end):
    return parse(
        f"""(float[N, 64] x, float[N] v) => (float[N, 64] y, float[N] z) {{ {start}
            p = Mul(s, big)  q = Sin(p)  r = Mul(q, big)  y = Sin(r)  z = {end} }}""",
        NUMBERS,
    )


def samples(*values):
    return tuple({"x": normal(1, 64, seed=n), "v": np.float32([value])} for n, value in enumerate(values))


def test_rounding_in_one_sample_excuses_no_other(monkeypatch):
    monkeypatch.setattr(cost, "_NODE", 0.03)
    source, clipped = chaotic_and_plain(EXACT, "Relu(v)"), chaotic_and_plain(FOLDED, "Clip(v, zero, top)")
    data = (*samples(1, 2), {"x": np.zeros((1, 64), np.float32), "v": np.float32([9.1])})
    assert verdict(source, clipped, data=data).first_difference == "z"
    assert not verdict(source, clipped, data=data[:2]).not_covered


def test_samples_that_the_time_limit_leaves_no_room_for_are_counted(monkeypatch):
    monkeypatch.setattr(candidate, "_DIAGNOSIS_SECONDS", 1e9)
    source, clipped = chaotic_and_plain(EXACT, "Relu(v)"), chaotic_and_plain(FOLDED, "Clip(v, zero, top)")
    (missed,) = verdict(source, clipped, data=samples(1, 2, 3)).not_covered
    assert "2 samples" in missed and "--check-timeout" in missed
    for values in ((9.1, 1, 2), (1, 9.1, 2), (1, 2, 9.1)):  # Each output has a worst of its own.
        assert verdict(source, clipped, data=samples(*values)).first_difference == "z"


@pytest.mark.parametrize("dims", ["N, 8", "N, T, 8"])
def test_a_light_model_runs_a_third_batch_size_however_its_cost_grows(monkeypatch, dims):
    def model(stop):
        text = f"(float[{dims}] x) => (float[{dims}] y) {{ r = Relu(x)  y = Slice(r, start, stop) }}"
        return parse(text, {"start": np.array([0]), "stop": np.array([stop])})

    monkeypatch.setattr(cost, "_NODE", 0.02)
    assert {len(feed["x"]) for feed in feeds(model(1 << 40))} == {1, 2, 3}
    assert status(model(1 << 40), model(2)) == "mismatch"


def test_a_model_that_refuses_odd_sizes_still_runs_a_third_batch_size():
    model = parse("""(float[N, 1, H, W] x) => (float[N, 1, H, W] y) <float[4] twice = {1, 1, 2, 2}> {
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)  u = Resize(p, "", twice)  y = Add(x, u) }""")
    assert {len(feed["x"]) for feed in feeds(model)} == {1, 2, 3}


@pytest.fixture
def costly(monkeypatch):
    monkeypatch.setattr(reference, "_LIGHT_WEIGHTS", 0)
    monkeypatch.setattr(search, "_COSTLY_SECONDS", 1e-4)


@pytest.mark.usefixtures("costly")
def test_a_model_that_predicts_long_results_gets_a_long_axis_up_to_that_prediction():
    def model(reach):
        """A late layer sees how far each token is from the first, up to `reach`."""
        text = f"""(float[1, T, 8] x) => (float[?, 8] y)
        <float reach = {{{reach}}}, float rate = {{20000}}> {{
            h = MatMul(x, w)  i = MatMul(h, w)  j = MatMul(i, w)  k = Tanh(j)
            c = Mul(k, zero)  o = Add(c, one)  far = CumSum(o, along)  near = Min(far, reach)
            e = Add(k, near)  s = Sigmoid(k)  t = ReduceMean<keepdims = 0>(s)  n = Mul(t, rate)
            whole = Round(n)  r = Range(zero, whole, one)  u = Unsqueeze(r, last)  p = MatMul(u, wide)
            m = ReduceMean(e)  q = MatMul(p, narrow)  y = Mul(q, m) }}"""
        weights = {"w": normal(8, 8), "wide": normal(1, 64), "narrow": normal(64, 8)}
        return parse(text, NUMBERS | weights | {"along": np.array(1), "last": np.array([1])})

    assert max(feed["x"].shape[1] for feed in feeds(model(1000))) == 3
    assert "a long axis" in verdict(model(1000), model(4)).reason
    assert status(model(1000), model(999)) == "verified"


def speech(start, end="Identity(q)", taken="x"):
    text = f"""(float[1, T, 8] {taken}) => (float[?, ?] y) <float rate = {{1000}}> {{ {start}
        h = MatMul(v, w)  s = Sigmoid(h)  t = ReduceSum<keepdims = 0>(s)  n = Mul(t, rate)
        r = Range(zero, n, one)  u = Unsqueeze(r, last)  p = MatMul(u, wide)  q = MatMul(p, narrow)
        y = {end} }}"""
    weights = {"w": normal(8, 2), "wide": normal(1, 64), "narrow": normal(64, 3)}
    return parse(
        text, NUMBERS | weights | {"last": np.array([1]), "rows": np.array([-1, 8]), "three": [1, 3, 8]}
    )


@pytest.mark.usefixtures("costly")
def test_a_length_that_only_the_first_part_of_the_source_takes_is_no_fault():
    end = "MatMul(q, f)"  # It needs three tokens.
    source, other = (
        speech(f"v = {v}  f = Reshape(v, rows)", end) for v in ("Identity(x)", "Reshape(x, three)")
    )
    assert status(source, other) == "verified"


@pytest.mark.usefixtures("costly")
def test_the_long_axis_of_a_cut_model_comes_with_its_new_inputs():
    source = speech("c = Neg(x)  d = Neg(c)  v = Relu(d)")
    how = {"edits": InterfaceEdits(inputs=("c",)), "foreign": False}
    assert status(source, speech("d = Neg(c)  v = Max(d, zero)", taken="c"), **how) == "verified"


def test_inner_tensors_that_could_not_be_read_do_not_stop_the_next_candidate(tmp_path, monkeypatch):
    def fail(*_):
        raise RunError("no room")

    source = chaotic_and_plain(EXACT, "Relu(v)")
    monkeypatch.setattr(ModelUnderTest, "fetch", fail)
    with np.errstate():
        checker = checker_of(source, tmp_path)
        wrong = saved(chaotic_and_plain(EXACT, "Neg(v)"), tmp_path, "b.onnx")
        assert checker.compare(wrong).status == "mismatch"
        assert checker.compare(saved(source, tmp_path, "c.onnx")).status == "verified"


def test_a_mismatch_stands_if_the_default_session_beside_it_never_ends(tmp_path):
    def model(end):
        return parse(f"(float[N, 8] x) => (float[N, 8] y) {{ y = {end} }}", {"top": np.float32(200)})

    notes = []
    with np.errstate():
        checker = checker_of(model("Min(x, top)"), tmp_path, notes.append)
        found = checker.compare(saved(model("Identity(x)"), tmp_path, "b.onnx"))
    assert found.status == "mismatch" and found.reason.startswith("on ")
    assert [note.verdict for note in notes if note.trying][-1] == found


@pytest.mark.parametrize(("result", "words"), [("Mul(x, one)", "default session"), ("Neg(x)", "output 'y'")])
def test_a_long_default_run_waits_its_turn_and_still_counts(monkeypatch, result, words):
    def model(end):
        return parse(f"(float[N, 8] x) => (float[N, 8] y) {{ y = {end} }}", NUMBERS)

    def faulty(self, proto, options):
        is_hit = options.level == "all" and proto.graph.node[0].op_type == "Mul"
        return load(self, model("Abs(x)") if is_hit else proto, options)

    load = OnnxRuntime.load
    monkeypatch.setattr(OnnxRuntime, "load", faulty)
    monkeypatch.setattr(default_session, "_LONG_SECONDS", 0)
    found = verdict(model("Identity(x)"), model(result))
    assert found.status == "mismatch" and words in found.reason


@pytest.mark.parametrize(("room", "is_at_once"), [(1000, True), (100, False)])
def test_a_forest_is_as_large_as_its_lists(tmp_path, monkeypatch, room, is_at_once):
    monkeypatch.setattr(reference, "_SMALL_WEIGHTS", room)
    forest = parse(
        """(float[N, 2] x) => (float[N, 1] y) { y = ai.onnx.ml.TreeEnsembleRegressor<
            n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [9.0, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
            target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.5, 2.5]>(x) }""",
        domains=["ai.onnx.ml"],
    )
    notes = []
    with np.errstate():
        found = checker_of(forest, tmp_path, notes.append).compare(saved(forest, tmp_path, "b.onnx"))
    assert found.status == "verified" and "default session options" in found.covered
    assert any(note.trying == AT_ONCE for note in notes) == is_at_once


@pytest.mark.parametrize(("name", "is_run"), [("s", True), ("other", False)])
def test_millions_of_terms_run_only_through_a_part_that_has_the_sum(monkeypatch, name, is_run):
    def model(body):
        head = "(float[N, T] x) => (float[N, 4] y, float[N, T] z) <int64[1] axes = {1}>"
        return parse(f"{head} {{ {body} }}", {"w": normal(1, 4)})

    runs = []
    monkeypatch.setattr(long_sums, "_long_feed", lambda *details: runs.append(details))
    source = model("z = Add(x, x)  s = ReduceL1(x, axes)  y = MatMul(s, w)")
    result = model(f"z = Sum(x, x)  p = Abs(x)  {name} = ReduceSum(p, axes)  y = MatMul({name}, w)")
    assert status(source, result) == "verified" and bool(runs) == is_run


def test_a_long_region_is_read_once_and_known_by_what_it_computes(monkeypatch):
    def model(first, last):
        steps = " ".join(f"s{i} = Sin(h{i})  h{i + 1} = Add(s{i}, h{i})" for i in range(30))
        body = f"a = MatMul(x, w)  b = MatMul(a, w)  {first}  {steps}  y = {last}"
        proto = parse(f"(float[2, 4] x) => (float[2, 4] y) {{ {body} }}", {"w": normal(4, 4)})
        return ModelUnderTest(proto, None, OnnxRuntime())

    calls, computation = [], parts._computation
    monkeypatch.setattr(parts, "_computation", lambda node: calls.append(node) or computation(node))
    source = model("same = Identity(b)  h0 = Tanh(same)", "Add(h30, h30)")
    result = model("h0 = Tanh(b)", "Sum(h30, h30)")
    pair = parts.ModelPair(source, result, ["y"], {"x": normal(2, 4)})
    assert pair.rewritten_regions(Tolerances(CheckOptions())).outputs == ["y"]
    assert len(calls) == len(set(calls))


@pytest.mark.parametrize(("last", "end", "most"), [("Cos", "c", 1), ("Tan", "b", 3)])
def test_inner_tensors_of_the_first_layers_are_fetched_only_if_the_last_differ(monkeypatch, last, end, most):
    def model(first, last):
        body = f"a = {first}(x, x)  b = Sin(a)  c = {last}(b)  y = MatMul(c, w)"
        proto = parse(f"(float[2, 4] x) => (float[2, 4] y) {{ {body} }}", {"w": normal(4, 4)})
        return ModelUnderTest(proto, None, OnnxRuntime())

    counts, fetch = [], ModelUnderTest.fetch
    monkeypatch.setattr(ModelUnderTest, "fetch", lambda *call: counts.append(len(call[2])) or fetch(*call))
    pair = parts.ModelPair(model("Add", "Cos"), model("Sum", last), ["y"], {"x": normal(2, 4)})
    assert pair.first_layers(0, Tolerances(CheckOptions())).outputs == [end] and max(counts) == most
