import numpy as np
import pytest

from onnxfold.verification import InterfaceEdits
from tests.support import normal, parse
from tests.verification.helpers import status, verdict

SOURCE = parse("(float[N, 4] x, float k) => (float[N, 4] y) { h = Sin(x)  m = Mul(h, k)  y = Cos(m) }")
BODY = "{ h = Sin(x)  m = Mul(h, k)  y = Cos(m) }"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"(float[2, 4] x, float k) => (float[2, 4] y) {BODY}", "fixes the dynamic axis 0 of 'x' at 2"),
        (f"(float[N, 4] x, float k, float j) => (float[N, 4] y) {BODY}", "needs a new input 'j'"),
        (f"(double[N, 4] x, double k) => (double[N, 4] y) {BODY}", "takes 'x' as double, not float"),
        (f"(float[N, 4] x, float k) => (float[N, 4] m) {BODY}", "lacks the output 'y'"),
        ("(float[N, 4] x, float k) => (float[N, 4] y) { y = Teleport(x) }", "does not run"),
        (
            "(float[N, 4] x, float k) => (float[] y) <int64[2] s = {1, 4}> "
            "{ r = Reshape(x, s)  h = Sin(r)  m = Mul(h, k)  y = Cos(m) }",
            "does not run",
        ),
    ],
)
def test_a_candidate_that_callers_could_not_use(text, words):
    result = verdict(SOURCE, parse(text))
    assert result.status == "mismatch" and words in result.reason


@pytest.mark.parametrize(
    ("text", "edits"),
    [
        (f"(float[7, 4] x, float k) => (float[7, 4] y) {BODY}", {"input_shape": {"x": (7, None)}}),
        (f"(float[7, 4] x, float k) => (float[7, 4] y) {BODY}", {"dim": {"N": 7}}),
        (f"(float[N, 4] x) => (float[N, 4] y) <float k = {{2.5}}> {BODY}", {"pin": {"k": np.float32(2.5)}}),
        ("(float[N, 4] h, float k) => (float[N, 4] y) { m = Mul(h, k)  y = Cos(m) }", {"inputs": ("h",)}),
        ("(float[N, 4] x, float k) => (float[N, 4] m) { h = Sin(x)  m = Mul(h, k) }", {"outputs": ("m",)}),
    ],
)
def test_an_edit_is_checked_through_its_mapping(text, edits):
    how = {"edits": InterfaceEdits(**edits), "foreign": False}
    assert status(SOURCE, parse(text), **how) == "verified"
    assert status(SOURCE, parse(text.replace("Mul", "Div")), **how) == "mismatch"
    assert status(SOURCE, parse(text), foreign=False) == "mismatch"


def test_sizes_are_found_that_fit_an_input_made_by_a_cut():
    source = parse("(float[N, M] x) => (float[M, N] y) { h = Transpose(x)  y = Cos(h) }")
    how = {"edits": InterfaceEdits(inputs=("h",), input_shape={"h": (40, 2)}), "foreign": False}
    right, wrong = (parse(f"(float[40, 2] h) => (float[40, 2] y) {{ y = {op}(h) }}") for op in ("Cos", "Sin"))
    assert (status(source, right, **how), status(source, wrong, **how)) == ("verified", "mismatch")


def test_a_test_shape_allows_a_fixed_dim():
    fixed = parse(f"(float[2, 4] x, float k) => (float[2, 4] y) {BODY}")
    assert status(SOURCE, fixed, test_shape={"x": (2, 4)}) == "verified"


def test_an_initializer_that_is_an_input_must_stay_overridable():
    weights = {"w": normal(4), "baked": normal(4)}
    source = parse("(float[4] x, float[4] w) => (float[4] y) { y = Mul(x, w) }", weights)
    ignoring = parse("(float[4] x, float[4] w) => (float[4] y) { y = Mul(x, baked) }", weights)
    frozen = parse("(float[4] x) => (float[4] y) { y = Mul(x, w) }", weights)
    assert status(source, ignoring) == status(source, frozen, foreign=False) == "mismatch"
    assert status(source, frozen, foreign=False, edits=InterfaceEdits(freeze_initializers=True)) == "verified"
    assert "1 overridable initializer ran only as stored" in verdict(source, frozen).not_covered


def test_dims_of_one_name_may_differ_unless_names_are_trusted():
    head = "(float[N] x, float[N] z) => (int64[1] y)"
    source, trusting = parse(head + "{ y = Shape(z) }"), parse(head + "{ y = Shape(x) }")
    assert status(source, trusting, foreign=False) == "mismatch"
    assert status(source, trusting, foreign=False, edits=InterfaceEdits(trust_dim_names=True)) == "verified"


def with_custom(before="Sin", after="Cos", gain=2):
    text = f"{{ h = {before}(x)  m = acme.Warp<gain = {gain}>(h)  y = {after}(m) }}"
    return parse("(float[N, 4] x) => (float[N, 4] y)" + text, domains=["acme"])


def test_all_around_an_unknown_operator_is_compared():
    result = verdict(with_custom())
    assert result.status == "unverified" and "lacks Warp" in result.reason and "Warp" in result.not_covered[0]
    for damage in ({"before": "Tan"}, {"after": "Tan"}, {"gain": 3}):
        assert status(with_custom(), with_custom(**damage)) == "mismatch"


def test_the_output_of_an_unknown_operator_is_shaped_for_its_readers():
    def model(scale):
        text = "(float[N, 4] x) => (float[N, 2] y) { m = acme.Widen(x)  y = Gemm(m, w) }"
        return parse(text, {"w": normal(9, 2) * scale}, domains=["acme"])

    assert "around it agree" in verdict(model(1)).reason
    assert status(model(1), model(2)) == "mismatch"


def test_what_cannot_run_after_an_unknown_operator_is_left_out():
    def model(op):
        text = f"{{ h = {op}(x)  m = acme.Bundle(h)  y = ConcatFromSequence<axis = 0>(m) }}"
        return parse("(float[N, 4] x) => (float[M, 4] y)" + text, domains=["acme"])

    assert "all after that" in verdict(model("Sin")).not_covered[0]
    assert status(model("Sin"), model("Cos")) == "mismatch"


def test_an_experimental_operator_without_a_kernel_may_be_spelled_out():
    template = "(double[1, 1, 2, 2] x) => (double[1, 1, 2, 2] y) <double k = {2}> { y = BODY }"
    source = parse(template.replace("BODY", "ImageScaler<scale = 2.0, bias = [0.0]>(x)"), opset=9)
    assert status(source, parse(template.replace("BODY", "Mul(x, k)"), opset=13)) == "unverified"


def test_stale_value_info_does_not_stop_the_check():
    model = parse("(float[N, 4] x) => (float[N, 4] y) <int64[9] h> { h = Sin(x)  y = Cos(h) }")
    assert status(model) == "verified"


def test_a_model_newer_than_onnxruntime_runs_under_older_numbers():
    source, other = (
        parse(f"(float[N] x) => (float[N] y) {{ y = {op}(x) }}", opset=99) for op in ("Abs", "Neg")
    )
    result = verdict(source)
    assert result.status == "verified" and "what is new after opset" in result.not_covered[0]
    assert status(source, other) == "mismatch"
