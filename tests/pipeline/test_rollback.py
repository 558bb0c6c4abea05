import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.rewrite import Phase, define_pass
from tests.support import assert_same, make_feed, normal, operators, parse, run

MODEL = parse(
    """(float[N,4] x) => (float[N,4] y) {
    a = Identity(x)
    p = Sigmoid(a)
    [harmless] q = Abs(p)
    n = Sin(k)
    b = Mul(q, x)
    [signed] c = Abs(b)
    d = Identity(c)
    y = Add(d, n) }""",
    {"k": normal(4)},
)


def drop_abs(node, build):
    """Right only where the input is positive."""
    return node.inputs[0]


@pytest.fixture
def wrong():
    onnxfold.rule("Abs", name="drop-abs")(drop_abs)
    return {"enable": "drop-abs"}


def test_the_guilty_rewrite_is_named_and_left_out_and_the_others_stay(wrong, tmp_path):
    output = tmp_path / "out.onnx"
    report = onnxfold.optimize(MODEL, output, **wrong).report["models"][0]
    assert report["status"] == "verified"
    assert [(item["rule"], item["nodes"]) for item in report["rolled_back"]] == [("drop-abs", ["signed"])]
    assert operators(onnx.load(output)) == ["Sigmoid", "Mul", "Abs", "Add"]
    assert_same(run(MODEL, make_feed(MODEL)), run(str(output), make_feed(MODEL)))


def test_under_strict_a_rollback_fails_and_the_old_output_stays(wrong, tmp_path):
    output = tmp_path / "out.onnx"
    output.write_bytes(b"earlier")
    with pytest.raises(onnxfold.MismatchError, match=r"drop-abs.*'signed'") as failure:
        onnxfold.optimize(MODEL, output, strict=True, **wrong)
    assert failure.value.report["models"][0]["status"] == "mismatch"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_a_wrong_lowering_is_a_failure(tmp_path):
    define_pass("lower-abs", Phase.LOWER, "", default=False).rule("Abs")(drop_abs)
    with pytest.raises(onnxfold.MismatchError, match="not rolled back"):
        onnxfold.optimize(MODEL, tmp_path / "out.onnx", enable="lower-abs")
    assert not list(tmp_path.iterdir())


def test_a_rule_that_is_wrong_everywhere_is_dropped_after_a_few_tries(wrong):
    nodes = " ".join(f"s{i} = Sin(v{i}) a{i} = Abs(s{i}) v{i + 1} = Sub(v0, a{i})" for i in range(8))
    result = onnxfold.optimize(parse(f"(float[N,9] v0) => (float[N,9] v8) {{ {nodes} }}"), **wrong)
    assert [item["everywhere"] for item in result.report["models"][0]["rolled_back"]] == [False, False, True]
    assert operators(result.model).count("Abs") == 8


def test_the_saved_repro_is_small_and_shows_the_fault(wrong, tmp_path):
    report = onnxfold.optimize(MODEL, save_repro=tmp_path, **wrong).report["models"][0]
    repro = report["rolled_back"][0]["repro"]
    assert operators(onnx.load(repro)) == ["Abs"]
    with pytest.raises(onnxfold.MismatchError, match="drop-abs"):
        onnxfold.optimize(repro, strict=True, **wrong)


def test_a_right_rule_of_the_users_fires_only_when_selected():
    @onnxfold.rule("Neg", name="neg-as-mul")
    def neg_as_mul(node, build):
        return build.op("Mul", node.inputs[0], np.float32(-1))

    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert operators(onnxfold.optimize(model, verify=False).model) == ["Neg"]
    assert operators(onnxfold.optimize(model, only="neg-as-mul", strict=True).model) == ["Mul"]


def test_a_user_cannot_take_the_name_of_a_builtin_pass():
    with pytest.raises(onnxfold.OptionError, match="taken"):
        onnxfold.rule("Abs", name="fold-constants")(drop_abs)


def test_a_rewrite_that_breaks_loading_is_rolled_back_though_no_input_runs():
    @onnxfold.rule("Abs", name="abs-as-misfit")
    def abs_as_misfit(node, build):
        return build.op("Pad", node.inputs[0], np.array([1, -1]), mode="unheard of")

    model = parse("""(float[4] x, float[N] z) => (float[4] y, float[] r) <int64[2] s = {-1, -1}> {
        y = Abs(x)  n = Shape(z)  o = Neg(n)  t = Min(s, o)  r = Reshape(z, t) }""")
    report = onnxfold.optimize(model, enable="abs-as-misfit").report["models"][0]
    assert report["status"] == "unverified"
    assert [(item["rule"], "not load" in item["reason"]) for item in report["rolled_back"]] == [
        ("abs-as-misfit", True)
    ]


def test_a_model_without_outputs_is_left_loadable():
    assert operators(onnxfold.optimize(parse("(float[4] x) => () { y = Neg(x) }")).model) == ["Neg"]
