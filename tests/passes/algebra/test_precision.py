"""Rewrites that hold for real numbers, and would change a result in floats or enlarge the file."""

import numpy as np
import pytest

from tests.passes.algebra.support import AWKWARD, becomes
from tests.support import normal

ML = ["ai.onnx.ml"]
NUMBERS = {"three": 3, "part": 0.3, "half": 0.5, "magic": 12582912, "huge": 1e8, "mean": 100, "zero": 0}
NUMBERS |= {"seven": 7, "square": 49, "minus": -1, "thousand": 1000, "turn": 2 * np.pi}
WEIGHTS = {
    **{name: np.float32(number) for name, number in NUMBERS.items()},
    "w": normal(4, 4),
    "steep": normal(4, 4) * 1000,
    "b": normal(4),
    "eye": np.eye(4, dtype=np.float32),
    "centre": np.full(4, -100, np.float32),
}
WHOLE = np.arange(2000, dtype=np.float32).reshape(-1, 4)


def stays(body, x, expected=None, **options):
    text = f"(float[N,4] x) => (float[N,?] y) {{ {body} }}"
    becomes(expected, text, WEIGHTS, feeds=[{"x": x}], domains=ML, **options)


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, three) c = Add(a, magic) d = Sub(c, magic) y = MatMul(d, w)",
        "a = Mul(x, three) c = Add(a, magic) d = Sub(c, magic) y = Div(d, three)",
        "a = Mul(x, thousand) c = Add(a, huge) d = Sub(c, huge) y = Mul(d, part)",
        "a = Mul(x, b) c = Add(a, magic) d = Sub(c, magic) y = Mul(d, part)",
    ],
)
def test_no_scale_passes_an_offset_that_rounds(body):
    stays(body, normal(8, 4), rtol=0)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Sub(x, mean) c = Mul(a, thousand) y = Gemm(c, w, b)", "Sub Gemm"),
        ("a = Sub(x, mean) p = MatMul(a, steep) y = Add(p, b)", "Sub Gemm"),
        ("a = Sub(x, mean) y = Gemm<alpha=1000.0>(a, eye, b)", None),
        ("a = Gemm(x, eye, centre) y = MatMul(a, steep)", None),
        ("a = Sub(x, mean) y = HardSigmoid<alpha=300.1>(a)", None),
        (
            "a = ai.onnx.ml.Scaler<offset=[100.0], scale=[1.0]>(x)"
            " y = ai.onnx.ml.LinearRegressor<coefficients=[1e3, -7e2, 3e2, 9e2], intercepts=[0.0]>(a)",
            None,
        ),
    ],
)
def test_centring_stays_before_large_weights(body, expected):
    stays(body, 100 + normal(64, 4) / 1000, expected)


@pytest.mark.parametrize(
    "rest",
    [
        "y = ThresholdedRelu<alpha=3.0>(c)",
        "y = ai.onnx.ml.Binarizer<threshold=3.0>(c)",
        "d = LeakyRelu(c) y = Ceil(d)",
        "d = Sum(c, c) y = Ceil(d)",
        "y = Sin(c)",
    ],
)
def test_arithmetic_before_a_steep_reader_keeps_its_order(rest):
    stays(f"a = Mul(x, seven) c = Div(a, square) {rest}", WHOLE, rtol=0)


@pytest.mark.parametrize(
    "body",
    [
        """r = If(flag) <
        then_branch = t () => (float[N,4] p) { a = Mul(x, seven) p = Div(a, square) },
        else_branch = e () => (float[N,4] q) { q = Abs(x) }> y = Ceil(r)""",
        """a = Mul(x, seven) c = Div(a, square) y = Loop(trips, flag, c) <
        body = l (int64 i, bool go, float[N,4] v) => (bool go, float[N,4] n) { n = Ceil(v) }>""",
    ],
)
def test_rounding_is_seen_across_a_subgraph(body):
    feed = {"x": WHOLE, "flag": np.array(True), "trips": np.array(1)}
    text = f"(float[N,4] x, bool flag, int64 trips) => (float[N,4] y) {{ {body} }}"
    becomes(None, text, WEIGHTS, feeds=[feed], rtol=0)


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, zero) c = Neg(a) y = Reciprocal(c)",
        "a = Add(x, zero) y = Pow(a, minus)",
        "a = Mul(x, zero) y = Add(x, a)",
        "a = Mul(x, b) y = Add(x, a)",
        "p = Abs(x) a = Mul(x, half) c = Mul(p, half) y = Add(a, c)",
    ],
)
def test_signed_zeros_and_infinities_fall_where_they_did(body):
    stays(body, AWKWARD.reshape(-1, 4), rtol=0)


def test_one_float16_channel_does_not_underflow():
    weights = {"s": np.array([1e-4, 1, 1e-4, 1e-4], np.float16), "w": (normal(4, 4) / 400).astype(np.float16)}
    text = "(float16[N,4] x) => (float16[N,4] y) { a = Mul(x, s) y = MatMul(a, w) }"
    becomes(None, text, weights, feeds=[{"x": np.array([[6e4, 1, -6e4, 6e4]], np.float16)}])


def test_a_double_factor_does_not_become_an_attribute():
    text = "(double[N,4] x, double[4,4] w) => (double[N,4] y) { a = Gemm(x, w) y = Mul(a, s) }"
    becomes(None, text, {"s": np.float64(0.3)}, rtol=1e-12)


def test_a_dilated_pool_may_see_only_padding():
    body = "r = Relu(x) a = MaxPool<kernel_shape=[2], dilations=[3], pads=[1,1]>(r) y = Relu(a)"
    becomes(None, f"(float[1,1,2] x) => (float[1,1,1] y) {{ {body} }}")


def test_a_bias_column_does_not_grow_to_a_matrix():
    text = "(float[16,2] x) => (float[16,16] y) { a = Add(x, s) y = Gemm(a, w, c) }"
    becomes(None, text, {"s": normal(2), "w": normal(2, 16), "c": normal(16, 1)})


def test_a_large_table_is_not_doubled_for_negative_indices():
    text = "(int64[N] i) => (float[N,64] y) { a = OneHot(i, depth, values) y = MatMul(a, w) }"
    weights = {"depth": np.array(100), "values": np.array([0, 1], np.float32), "w": normal(100, 64)}
    becomes(None, text, weights)
