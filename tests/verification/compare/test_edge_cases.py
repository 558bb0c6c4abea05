"""Faults that need unusual values or sizes, and honest rounding that such inputs make look large."""

import time
from itertools import count

import numpy as np
import pytest

from onnxfold.ir.from_proto import model_from_proto
from onnxfold.verification import InterfaceEdits
from onnxfold.verification.inputs import edge_cases
from onnxfold.verification.inputs.bounds import bounds_of
from tests.support import normal, parse, rewritten
from tests.verification.helpers import status, verdict


def assert_caught(source, result, words, **options):
    found = verdict(source, result, **options)
    assert found.status == "mismatch" and words in found.reason, found.reason
    assert status(source, **options) == "verified"


def pair(template, first, second, weights=None, **options):
    return [parse(template.replace("BODY", body), weights, **options) for body in (first, second)]


def test_bounds_are_solved_for_the_input():
    model = parse("""(float[N] x) => (float[N] y)
        <float b = {40}, float s = {25}, float lo = {-1}, float hi = {2}> {
        d = Sub(b, x)  a = Div(d, s)  c = Clip(a, lo, hi)  y = Sqrt(c) }""")
    assert bounds_of(model_from_proto(model).graph.inputs[0]) == [-10, 40, 65]


@pytest.mark.parametrize("shape", ["N", "3"])
def test_a_ceiling_that_only_a_large_input_reaches(shape):
    template = f"""(float[{shape}] x) => (float[{shape}] y)
        <float s = {{50000}}, float lo = {{0}}, float hi = {{0.999999}}, float one = {{1}}> {{
        a = Div(x, s)  c = Clip(a, lo, BODY)  m = Sub(one, c)  y = Log(m) }}"""
    assert_caught(*pair(template, "hi", "one"), "bounds")


@pytest.mark.parametrize(("kind", "shape"), [("float", "N"), ("float", "1, 8"), ("int64", "N")])
def test_a_whole_number_that_moves_to_the_next_bucket(kind, shape):
    template = f"""({kind}[{shape}] x) => (float[{shape}] y) <float w = {{41}}, float r = {{{1 / 41}}}> {{
        f = Cast<to = 1>(x)  q = BODY  y = Floor(q) }}"""
    assert_caught(*pair(template, "Div(f, w)", "Mul(f, r)"), "'y'")


def test_a_nan_at_the_edge_of_a_domain():
    template = """(float[N] x) => (float[N] y) <float s = {41}, float r = {%r}, float one = {1}> {
        a = BODY  b = Sub(a, one)  y = Sqrt(b) }""" % (1 / 41)
    assert_caught(*pair(template, "Div(x, s)", "Mul(x, r)"), "NaN")


def test_ties_that_a_scale_in_the_weights_breaks():
    codes = np.sign(normal(40, 32))
    template = """(float[N, 40] x) => (int64[N] y) <float n = {40}> {
        BODY  y = ArgMax<axis = 1, keepdims = 0>(q) }"""
    models = pair(
        template, "p = MatMul(x, w)  q = Div(p, n)", "q = MatMul(x, v)", {"w": codes, "v": codes / 40}
    )
    assert_caught(*models, "'y'")


def test_flips_behind_a_learned_layer_are_rounding():
    weights = {"w": normal(16, 512), "v": normal(16, 512) * np.float32(3000)}
    template = "(float[N, 16] x) => (float[N, 512] y) <float n = {3000}> { BODY  y = Floor(q) }"
    assert (
        status(*pair(template, "p = MatMul(x, w)  q = Mul(p, n)", "q = MatMul(x, v)", weights)) == "verified"
    )


NORM = """(float[N, 48] x) => (float[N, 48] y) <float e = {0.00001}, float b = {0.3}> {
    m = ReduceMean<axes = [1]>(x)  BODY }"""
SPREAD = "d = Sub(x, m)  q = Mul(d, d)  v = ReduceMean<axes = [1]>(q)  w = Add(v, e)  r = Sqrt(w)"
TWO_PASSES = SPREAD + "  n = Div(d, r)  y = Add(n, b)"


def test_a_bias_lost_on_flat_values():
    shifted = SPREAD + "  p = Div(x, r)  o = Div(m, r)  s = Sub(b, o)  y = Add(p, s)"
    assert_caught(*pair(NORM, TWO_PASSES, shifted, opset=17), "flat values")


ONE_PASS = """d = Sub(x, m)  xx = Mul(x, x)  s = ReduceMean<axes = [1]>(xx)  mm = Mul(m, m)  u = Sub(s, mm)
    a = Abs(u)  t = Add(a, e)  o = Sqrt(t)  k = Div(d, o)  y = Add(k, b)"""


def test_a_variance_in_one_pass_is_a_fault_only_in_the_result():
    careful, hasty = pair(NORM, TWO_PASSES, ONE_PASS, opset=17)
    assert_caught(careful, hasty, "offset values")
    assert status(hasty, careful) == "verified"


def test_cancellation_on_flat_values_is_rounding():
    template = """(float[N] x) => (float[N] y) <float k = {0.1}, float c = {102.4}, float z = {1024.0001}> {
        BODY }"""
    models = pair(template, "a = Mul(x, k)  y = Sub(a, c)", "b = Sub(x, z)  y = Mul(b, k)")
    assert status(*models) == "verified"


def test_a_result_need_not_overflow_where_its_source_does():
    template = "(float[N, 5] x) => (float[N, 5] y) <int64[1] a = {1}> { BODY }"
    assert (
        status(*pair(template, "e = Exp(x)  s = ReduceSum(e, a)  y = Div(e, s)", "y = Softmax(x)"))
        == "verified"
    )


def test_a_long_sum_is_a_fault_only_where_the_result_is_the_less_exact():
    template = "(float[N, T] x) => (float[N, 1] y) <int64[1] a = {1}> { BODY }"
    pairwise = "q = Mul(x, x)  y = ReduceSum(q, a)"
    running = "q = Mul(x, x)  c = CumSum(q, a)  y = ReduceMax(c, a)"
    careful, hasty = pair(template, pairwise, running)
    assert_caught(careful, hasty, "millions of terms")
    assert status(hasty, careful) == "verified"


def test_an_empty_batch():
    template = "(float[N, 2, 3] x) => (float[N, 6] y) <int64[2] s = {BODY}> { y = Reshape(x, s) }"
    assert_caught(*pair(template, "0, 6", "0, -1"), "an empty batch")


def test_a_long_axis():
    template = """(float[1, T] x) => (float[1, ?] y)
        <int64[1] z = {0}, int64[1] e = {BODY}, int64[1] a = {1}> {
        y = Slice(x, z, e, a) }"""
    assert_caught(*pair(template, "1000000000", "200"), "a long axis")


TOWERS = """(float[T, 8] a, float[T, 8] b) => (float[?, 8] y) <int64[1] z = {0}> {
    n = Shape<end = 1>(a)  BODY  y = Concat<axis = 0>(a, c) }"""


def test_unequal_dims_of_one_name():
    models = pair(TOWERS, "c = Identity(b)", "c = Slice(b, z, n, z)")
    assert_caught(*models, "unequal dims")
    assert status(*models, foreign=False, edits=InterfaceEdits(trust_dim_names=True)) == "verified"


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("onnxfold.verification.reference._LIGHT_WEIGHTS", -1)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize(
    "test",
    [test_unequal_dims_of_one_name, test_an_empty_batch, test_a_long_axis, test_a_bias_lost_on_flat_values],
)
def test_a_large_model_gets_the_same_runs(test):
    test()


@pytest.mark.usefixtures("large")
def test_a_costly_model_has_its_first_layers_compared(monkeypatch):
    monkeypatch.setattr(edge_cases, "_AFFORDABLE_SECONDS", -1)
    template = """(float[N, 4] x) => (float[N, 4] y) <float lo = {-500}, float hi = {500}> {
        c = BODY  p = MatMul(c, w)  q = MatMul(p, w)  y = MatMul(q, w) }"""
    source, unclipped = pair(template, "Clip(x, lo, hi)", "Identity(x)", {"w": normal(4, 4)})
    assert_caught(source, unclipped, "'c'")
    respelt = parse(template.replace("c = BODY", "m = Max(x, lo)  c = Min(m, hi)"), {"w": normal(4, 4)})
    assert any("flat values (first layers)" in line for line in verdict(source, respelt).covered)
    assert any("flat values (first layers unchanged)" in line for line in verdict(source).covered)


def test_masked_scores_may_be_the_lowest_float_or_minus_infinity():
    def model(fill):
        text = "(float[N] x, bool[N] m) => (float[N] y) { y = Where(m, x, k) }"
        return parse(text, {"k": np.float32(fill)})

    lowest = model(np.finfo(np.float32).min)
    assert status(lowest, model(-np.inf)) == status(model(-np.inf), lowest) == "verified"
    assert status(lowest, model(np.inf)) == status(model(-1e9), model(-np.inf)) == "mismatch"


DEEP = """(float[N, 4] x) => (float[N, 4] y) <float lo = {-900}, float hi = {900}, float e = {1e-12}> {
    p = MatMul(x, w)  q = MatMul(p, w)  r = MatMul(q, w)  BODY  y = MatMul(c, w) }"""


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize(
    ("body", "same", "broken", "words"),
    [
        ("c = Clip(r, lo, hi)", "m = Max(r, lo)  c = Min(m, hi)", "c = Identity(r)", "large values"),
        (
            "a = Abs(r)  d = Add(a, e)  c = Div(r, d)",
            "b = Abs(r)  f = Add(b, e)  g = Reciprocal(f)  c = Mul(r, g)",
            "b = Abs(r)  c = Div(r, b)",
            "zeros",
        ),
    ],
)
def test_a_costly_model_has_its_rewritten_regions_run_alone(monkeypatch, body, same, broken, words):
    monkeypatch.setattr(edge_cases, "_AFFORDABLE_SECONDS", -1)
    weights = {"w": normal(4, 4)}
    assert_caught(*pair(DEEP, body, broken, weights), f"on {words} from a layer")
    found = verdict(*pair(DEEP, body, same, weights))
    assert found.status == "verified" and any(f"{words} (rewritten regions)" in c for c in found.covered)


@pytest.mark.usefixtures("large")
def test_a_region_that_runs_alone_keeps_the_range_of_its_input(monkeypatch):
    monkeypatch.setattr(edge_cases, "_AFFORDABLE_SECONDS", -1)
    models = pair(DEEP, "s = Relu(r)  c = Abs(s)", "s = Relu(r)  c = Identity(s)", {"w": normal(4, 4)})
    assert status(*models) == "verified"


def test_the_clock_chooses_no_run(monkeypatch):
    model = parse(NORM.replace("BODY", TWO_PASSES), opset=17)
    quick = verdict(model)
    monkeypatch.setattr(time, "process_time", count(step=3).__next__)
    assert verdict(model) == quick and "first layers" not in " ".join(quick.covered)


@pytest.mark.parametrize("body", ["p = MatMul(x, z)", "p = Exp(x)"])
def test_values_on_which_the_source_overflows_float16_unseen_are_left_out(body):
    template = f"""(float16[N, N] x, float16[N, N] z) => (float[N, N] y, float16[N, N] h) {{
        {body}  y = Cast<to = 1>(p)  BODY }}"""
    models = pair(template, "c = Cast<to = 10>(p)  h = Identity(c)", "h = Identity(p)")
    assert status(*models) == "verified"


def test_an_overflow_of_float16_in_the_result_alone_is_a_fault():
    template = "(float16[N] x) => (float16[N] y) { c = BODY  y = Mul(c, k) }"
    weights = {"k": np.float16(100), "hi": np.float16(500)}
    assert_caught(*pair(template, "Min(x, hi)", "Identity(x)", weights), "NaN or Inf")


@pytest.mark.parametrize("given", [{"rtol": 1e-3}, {"atol": 1e-5}, {"rtol": 0, "atol": 1e-5}])
def test_a_given_tolerance_gets_edge_values_and_allows_their_rounding(given):
    template = "(float[N] x) => (float[N] y) <float k = {7}, float r = {%r}, float hi = {500}> { BODY }" % (
        1 / 7
    )
    assert_caught(*pair(template, "y = Min(x, hi)", "y = Identity(x)"), "'y'", **given)
    assert status(*pair(template, "y = Div(x, k)", "y = Mul(x, r)"), **given) == "verified"


def test_a_quantized_model_need_not_take_values_beyond_its_scale():
    template = "(float[N] x) => (float[N] y) <float s = {0.4}, int8 z = {0}> { BODY }"
    models = pair(template, "y = Identity(x)", "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)")
    assert status(*models, atol=0.21) == "verified"


def test_nan_that_only_a_recurrent_kernel_hides_is_not_held_against_its_plain_form():
    model = parse(
        """(float[2,1,4] x) => (float[2,1,1,2] y) {
        n = ReduceL2(x, axes) u = Div(x, n) y = LSTM<hidden_size=2>(u, w, r, b) }""",
        {"axes": [2], "w": normal(1, 8, 4), "r": normal(1, 8, 2), "b": normal(1, 16)},
    )
    assert status(model, rewritten(model, enable=["unroll-rnn"]).model) == "verified"


def decoder_pair(query):
    """Attention with a cache, spelt out and fused."""
    template = """(float[B,1,S,4] x, float[B,1,P,4] past_key, float[B,1,P,4] past_value, float[B,1,S,4] q)
        => (float[B,1,S,4] y, float[B,1,?,4] k, float[B,1,?,4] v) <float half = {0.5}> { n = Neg(x)  BODY }"""
    spelt = f"""k = Concat<axis=2>(past_key, n)  v = Concat<axis=2>(past_value, n)
        t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul({query}, t)  s = Mul(p, half)
        w = Softmax(s)  y = MatMul(w, v)"""
    return pair(template, spelt, f'y, k, v = Attention({query}, n, n, "", past_key, past_value)', opset=23)


def test_attention_may_refuse_an_empty_cache_of_another_batch():
    found = verdict(*decoder_pair("x"), foreign=False)
    assert found.status == "verified", found.reason
    assert any("empty cache of another batch" in words for words in found.not_covered)


def test_a_refused_cache_does_not_excuse_a_missing_broadcast():
    found = verdict(*decoder_pair("q"), foreign=False)
    assert found.status == "mismatch" and "unequal dims" in found.reason
