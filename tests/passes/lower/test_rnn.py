import numpy as np
import onnx
import pytest

from onnxfold.target import Target
from scripts.runtime_version import IS_OLD_RUNTIME
from tests.passes.lower.rnn_spec import by_the_spec, random_case
from tests.support import assert_same, check, make_feed, normal, parse, rewritten, run

RECURRENT = {"GRU", "LSTM", "RNN"}
ON = {"enable": ["unroll-rnn"]}


def agrees_with_the_oracles(seed, dynamic_steps=False, **selection):
    model, op, attributes, arrays, feed = random_case(seed, dynamic_steps)
    result = rewritten(model, **selection)
    assert not RECURRENT & set(result.ops), result.log.skips
    onnx.checker.check_model(result.model, full_check=True)
    got, want = run(result.model, feed), by_the_spec(op, attributes, arrays)
    for info, array in zip(model.graph.output, got, strict=True):
        assert (array.dtype, array.shape) == (want[info.name].dtype, want[info.name].shape)
        np.testing.assert_allclose(array, want[info.name], rtol=2e-4, atol=2e-5)
    # onnxruntime refuses layout 1, and once returned stale states for an empty sequence.
    if not attributes.get("layout") and not (IS_OLD_RUNTIME and 0 in arrays.get("lengths", ())):
        for theirs, ours in zip(run(model, feed), got, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)
    return result


@pytest.mark.parametrize("seed", range(60))
def test_written_out(seed):
    result = agrees_with_the_oracles(seed, **(ON if seed % 2 else {"only": ["unroll-rnn"]}))
    assert not {"Scan", "Loop"} & set(result.ops)


@pytest.mark.parametrize("seed", range(1000, 1024))
def test_unknown_step_count_becomes_a_scan_or_loop(seed):
    result = agrees_with_the_oracles(seed, dynamic_steps=True, **ON)
    assert ("Scan" if result.model.opset_import[0].version >= 9 else "Loop") in result.ops


@pytest.mark.parametrize("seed", range(2000, 2016))
def test_target_without_scan_and_where(seed):
    target = Target("small", denied=frozenset({"Scan", "Where", "Expand"}))
    result = agrees_with_the_oracles(seed, dynamic_steps=True, target=target, **ON)
    assert "Loop" in result.ops
    assert not target.denied & set(result.ops)


def gru(x="6,n,4", attributes="", hidden=80, inputs="", more=""):
    weights = {"w": normal(1, 3 * hidden, 4) / 4, "r": normal(1, 3 * hidden, hidden) / 16}
    return parse(
        f"""(float[{x}] x {inputs}) => (float[?,?,?,?] y, float[?,?,?] h)
        {{ y, h = GRU<hidden_size={hidden} {attributes}>(x, w, r {more}) }}""",
        weights,
    )


def weight_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


@pytest.mark.parametrize(("linear_before_reset", "products"), [(1, 1), (0, 2)])
def test_projects_once_and_shares_weights(linear_before_reset, products):
    model = gru(attributes=f", linear_before_reset={linear_before_reset}")
    result = check(model, **ON)
    assert result.counts["MatMul"] + result.counts["Gemm"] <= 1 + 6 * products
    assert weight_bytes(result.model) < 1.05 * weight_bytes(model)


def test_an_empty_batch_runs():
    result = rewritten(gru(), **ON)
    y, h = run(result.model, {"x": normal(6, 0, 4)})
    assert (y.shape, h.shape) == ((6, 1, 0, 80), (1, 0, 80))


def test_nan_in_the_padding_stays_out():
    model = gru(attributes=', direction="reverse"', inputs=", int32[n] lengths", more=", , lengths")
    x = normal(6, 2, 4)
    x[3:, 1] = np.nan
    feed = {"x": x, "lengths": np.array([6, 3], np.int32)}
    result = check(model, feeds=[feed], **ON)
    assert np.isfinite(run(result.model, feed)[0]).all()


@pytest.mark.parametrize(("opset", "batch"), [(7, "n"), (8, "2"), (10, "n"), (18, "n")])
@pytest.mark.parametrize("steps", ["6", "t"])
def test_nan_in_the_padding_stays_out_without_where(opset, batch, steps):
    model = gru(f"{steps},{batch},4", ', direction="reverse"', 3, f", int32[{batch}] lengths", ", , lengths")
    model.opset_import[0].version = opset
    feed = {"x": normal(6, 2, 4), "lengths": np.array([6, 3], np.int32)}
    feed["x"][3:, 1] = np.nan
    result = check(model, feeds=[feed], target=Target("small", denied=frozenset({"Where"})), **ON)
    assert "GRU" not in result.ops


@pytest.mark.parametrize("seed", range(1000, 1016))
def test_no_steps_give_an_empty_sequence_and_zero_states(seed):
    model, op, attributes, arrays, feed = random_case(seed, dynamic_steps=True)
    axis = attributes.get("layout", 0)
    want = by_the_spec(op, attributes, arrays)
    want["Y"] = want["Y"].take([], axis)
    feed = feed | {"X": feed["X"].take([], axis)}
    if "lengths" in feed:
        feed["lengths"] = feed["lengths"] * 0
    for info, got in zip(model.graph.output, run(rewritten(model, **ON).model, feed), strict=True):
        assert_same(np.zeros_like(want[info.name]), got)


def test_steps_over_the_limit_become_a_scan():
    result = check(gru(), options={"unroll-rnn": {"max_steps": 5}}, **ON)
    assert result.counts["Scan"] == 1
    assert "max_steps = 6" in "".join(result.log.notes)


@pytest.mark.parametrize(
    ("x", "flag"), [("frames,n,4", "--dim frames=N would"), ("?,1,4", "--input-shape x:N,1,4 would")]
)
def test_names_the_flag_that_fixes_the_step_count(x, flag):
    result = rewritten(gru(x), target=Target("flat", denied=frozenset({"Scan", "Loop"})), **ON)
    (skip,) = result.log.skips
    assert result.ops == ["GRU"]
    assert flag in skip.reason


def test_traces_the_step_count_to_its_input():
    model = parse(
        """(float[n,4,frames] x) => (float[?,?,?] h) {
            pooled = MaxPool<kernel_shape=[2], strides=[2]>(x)
            steps = Transpose<perm=[2,0,1]>(pooled)
            y, h = GRU<hidden_size=2>(steps, w, r) }""",
        {"w": normal(1, 6, 4), "r": normal(1, 6, 2)},
    )
    (skip,) = rewritten(model, options={"unroll-rnn": {"loops": False}}, **ON).log.skips
    assert skip.reason.endswith("; --dim frames=N would fix it")


@pytest.mark.parametrize("name", ["LeakyRelu", "HardSigmoid", "Elu", "relu"])
def test_default_alpha_and_beta(name):
    check(gru(attributes=f', activations=["Sigmoid", "{name}"]', hidden=3), **ON)


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        ('"Sigmoid", "Swish"', "no activation 'Swish'"),
        ('"Tanh"', "needs 2"),
        ('"Tanh", "ScaledTanh"', "default"),
    ],
)
def test_undefined_activations_are_left_alone(names, reason):
    (skip,) = rewritten(gru(attributes=f", activations=[{names}]"), **ON).log.skips
    assert reason in skip.reason


def test_a_default_that_onnxruntime_lacks_follows_the_spec_with_a_warning():
    given, missing = (
        rewritten(gru(attributes=f', activations=["Tanh", "ThresholdedRelu"] {alpha}', hidden=3), **ON)
        for alpha in (", activation_alpha=[1.0]", "")
    )
    assert given.model.graph.node == missing.model.graph.node
    assert (len(given.log.warnings), len(missing.log.warnings)) == (0, 1)


def test_inside_a_branch():
    model = parse(
        """(float[3,n,4] x, bool go) => (float[1,n,2] y) { y = If(go) <
            then_branch = a () => (float[1,n,2] h) { all, h = LSTM<hidden_size=2>(x, w, r) },
            else_branch = b () => (float[1,n,2] g) {
                rest, g = LSTM<hidden_size=2, direction="reverse">(x, w, r) }> }""",
        {"w": normal(1, 8, 4), "r": normal(1, 8, 2)},
    )
    assert "LSTM" not in check(model, **ON).ops


def test_float16():
    weights = {"w": normal(1, 9, 4, dtype=np.float16), "r": normal(1, 9, 3, dtype=np.float16)}
    model = parse("(float16[4,n,4] x) => (float16[4,1,n,3] y) { y = GRU<hidden_size=3>(x, w, r) }", weights)
    result, feed = rewritten(model, **ON), make_feed(model)
    assert "GRU" not in result.ops
    assert_same(run(model, feed), run(result.model, feed), rtol=1e-2)


def test_is_off_by_default():
    assert rewritten(gru()).ops == ["GRU"]


def test_a_negative_clip_is_left_alone():
    (skip,) = rewritten(gru(attributes=", clip=-1.0"), **ON).log.skips
    assert skip.reason == "its clip is not positive"
