"""Models that a rewrite would break by rounding: near constants, steps, ties, edges and weaker kernels."""

import numpy as np
import pytest

from tests.support import check, normal, parse

NUMBERS = {
    "zero": 0, "one": 1, "two": 2, "three": 3, "six": 6, "seven": 7, "ten": 10, "hundred": 100, "half": 0.5,
    "k": 0.3, "r": 0.7, "gamma": 2.2, "eps": 1e-5, "tiny": 1e-12, "nearly": 0.99999, "root2": 2**0.5,
}  # fmt: skip
AXES = {"a0": np.array([0]), "a1": np.array([1]), "a2": np.array([2]), "count": np.array([3])}
WHOLE = np.arange(30, 1030).reshape(-1, 8)
SIGNS = np.sign(normal(200, 48, seed=4))
# Exactly 0 at 30, and a little off once its constants are merged.
RESCALED = "a = Div(x, hundred) b = Sub(a, k) v = Div(b, r) "
# Whole numbers come back as they were, or nearly so.
THIRDS = "a = Div(x, seven) b = Div(a, three) v = Mul(b, hundred) "


def kept(body, x, out="float", weights=None, rank=None, opset=18, dtype=np.float32, rtol=0):
    """Assert that the default passes keep the outputs, bit for bit unless `rtol` is given."""
    kind = "float16" if dtype == np.float16 else "float"
    x = np.asarray(x, dtype)
    shape = ",".join(["N", *map(str, x.shape[1:])])
    result = ",".join("?" * (x.ndim if rank is None else rank))
    constants = {name: np.asarray(v, dtype) for name, v in (NUMBERS | (weights or {})).items()} | AXES
    text = f"({kind}[{shape}] x) => ({kind if out == 'float' else out}[{result}] y) {{ {body} }}"
    model = parse(text, constants, opset=opset, domains=["com.microsoft", "ai.onnx.ml"])
    return check(model, feeds=[{"x": x}], rtol=rtol)


@pytest.mark.parametrize(
    "body",
    [
        "a = Div(x, hundred) y = Clip(a, zero, nearly)",
        "a = Div(x, hundred) y = Clip(a, zero, last)",
        "a = Add(x, three) c = Clip(a, zero, six) y = Div(c, over_six)",
        "a = Mul(x, two) c = Clip(a, minus, one) h = Mul(c, half) y = Add(h, over_half)",
    ],
)
def test_ends_near_zero_and_one_stay(body):
    weights = {"last": 1 - 2**-24, "over_six": 6.00001, "minus": -1, "over_half": 0.500001}
    assert "HardSigmoid" not in kept(body, [[-500, 500]], weights=weights, rtol=1e-7).ops


def test_a_gate_that_never_closes_is_no_hard_swish():
    body = "g = HardSigmoid<alpha=0.16666667, beta=0.50001>(x) y = Mul(x, g)"
    assert "HardSwish" not in kept(body, [[-3, 1]]).ops


def test_a_gain_near_one_stays():
    body = "g = HardSigmoid<alpha=0.16666667>(x) h = Mul(x, g) y = Mul(h, nearly)"
    assert kept(body, [[8, 16]]).ops == ["HardSwish", "Mul"]


def test_a_gate_with_a_leak_is_no_gelu():
    body = "a = Div(x, root2) e = Erf(a) g = Add(e, leak) m = Mul(x, g) y = Mul(m, half)"
    assert "Gelu" not in kept(body, [[-1e4]], weights={"leak": 1 + 2**-21}, opset=20).ops


@pytest.mark.parametrize(
    ("tail", "out"),
    [
        ("y = Sqrt(v)", "float"),
        ("y = Pow(v, gamma)", "float"),
        ("y = Log(v)", "float"),
        ("y = Reciprocal(v)", "float"),
        ("y = Div(one, v)", "float"),
        ("p = Relu(v) q = Add(p, tiny) y = Log(q)", "float"),
        ("p = Relu(v) y = Sqrt(p)", "float"),
        ("p = Sub(one, v) y = Acos(p)", "float"),
        ("p = Add(one, v) y = Acosh(p)", "float"),
        ("y = Sign(v)", "float"),
        ("t = Tanh(v) y = Sign(t)", "float"),
        ("y = Cast<to=9>(v)", "bool"),
        ("y = Equal(v, zero)", "bool"),
        ("p = MatMul(v, learned) y = Sign(p)", "float"),
        ("p = MatMul(v, positive) y = Sqrt(p)", "float"),
        ("q = ReduceSumSquare(v, a1) e = Add(q, tiny) s = Sqrt(e) y = Div(v, s)", "float"),
        ("p = Div(v, tiny) y = Tanh(p)", "float"),
        ("y = LpNormalization(v)", "float"),
        ("y = ai.onnx.ml.Binarizer(v)", "float"),
        ("s = SequenceConstruct(v, x) c = ConcatFromSequence<axis=0>(s) y = Sign(c)", "float"),
        ("".join(f"v{'v' * i}v = Erf(v{'v' * i}) " for i in range(70)) + f"y = Sign({'v' * 71})", "float"),
    ],
    ids=lambda text: text[:40],
)
def test_an_exact_zero_stays_before_an_edge(tail, out):
    weights = {"learned": normal(8, 8), "positive": np.abs(normal(8, 8))}
    kept(RESCALED + tail, np.full((2, 8), 30), out, weights)


@pytest.mark.parametrize(
    ("tail", "out"),
    [
        ("y = Floor(v)", "float"),
        ("m = ReduceMean(v, a1) y = Ceil(m)", "float"),
        ("m = CumSum(v, axis) y = Floor(m)", "float"),
        ("m = MatMul(v, eye) y = Cast<to=6>(m)", "int32"),
        ("big = Constant<value_float=8388608.0>() h = Add(v, big) y = Sub(h, big)", "float"),
        ("y = Mod<fmod=1>(v, ten)", "float"),
        ("q = com.microsoft.QuantizeLinear(v, hundred) y = Cast<to=1>(q)", "float"),
        ("h = Cast<to=10>(v) y = Cast<to=1>(h)", "float"),
        (
            """c = Greater(top, zero) y = If(c) <then_branch = t () => (float[N,8] p) { p = Floor(v) },
            else_branch = e () => (float[N,8] q) { q = Neg(x) }>""",
            "float",
        ),
        (
            """c = Greater(top, zero) m = If(c) <then_branch = t () => (float[N,8] p) { p = Abs(v) },
            else_branch = e () => (float[N,8] q) { q = Neg(x) }> y = Floor(m)""",
            "float",
        ),
        (
            """s, y = Loop(trips, , x, x) <body = l (int64 i, bool go, float[N,8] s0, float[N,8] y0)
            => (bool on, float[N,8] s1, float[N,8] y1) { on = Identity(go) y1 = Floor(s0) s1 = Abs(v) }>""",
            "float",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_whole_numbers_stay_before_a_step(tail, out):
    start = "axis = Constant<value_int=1>() trips = Constant<value_int=2>() top = ReduceMax<keepdims=0>(x) "
    assert kept(start + THIRDS + tail, WHOLE * 21, out, {"eye": np.eye(8)}).counts["Div"] == 2


@pytest.mark.parametrize(
    "weights",
    [
        np.sign(normal(48, 64)),
        np.round(normal(48, 64) * 40),
        np.round(normal(48, 64) * 16) / 16,
        np.sign(normal(48, 64)) * 0.125,
    ],
    ids=["signs", "integers", "sixteenths", "eighths"],
)
@pytest.mark.parametrize(
    ("tail", "out"),
    [
        ("y = ArgMin<axis=1>(v)", "int64"),
        ("t, y = TopK(v, count)", "int64"),
        ("y = Hardmax(v)", "float"),
        ("s = Softmax(v) y = ArgMax<axis=1>(s)", "int64"),
        ("m = ReduceMax(v, a1) y = Equal(v, m)", "bool"),
        ("u = Unsqueeze(v, a0) t, i = MaxPool<kernel_shape=[16]>(u) y = Squeeze(i, a0)", "int64"),
    ],
)
def test_ties_stay_behind_written_weights(weights, tail, out):
    assert "Div" in kept("p = MatMul(x, w) v = Div(p, seven) " + tail, SIGNS, out, {"w": weights}).ops


def test_batchnorm_stays_behind_binary_filters():
    weights = {"w": np.sign(normal(4, 48, 1)), "s": [1] * 4, "o": [0] * 4, "m": [2] * 4, "var": [9.5] * 4}
    body = "c = Conv(x, w) n = BatchNormalization(c, s, o, m, var) y = ArgMax<axis=1>(n)"
    kept(body, SIGNS[:, :, None], "int64", weights)


def test_the_largest_of_learned_values_still_becomes_one():
    body = """p = Gemm(x, w, bias) m = ReduceMax(p, a1) n = Div(p, m) a = Div(n, seven) b = Mul(a, seven)
        y = GreaterOrEqual(b, one)"""
    assert kept(body, normal(50, 8), "bool", {"w": normal(8, 8), "bias": normal(8)}).counts["Div"] == 2


@pytest.mark.parametrize(
    "body",
    [
        "t = Abs(x) y = ReduceSum(t, a0)",
        "t = Pow(x, two) s = ReduceSum(t, a0) y = Sqrt(s)",
        "t = ReduceSum(x, a0) y = Log(t)",
        "t = Transpose(x) y = ReduceMean<keepdims=0>(t, a1)",
        "t = Transpose(x) s = ReduceMean(t, a1) y = Transpose(s)",
        "t = ReduceMean(x, a1) y = ReduceMean(t, a0)",
    ],
)
def test_sums_of_unknown_length_keep_their_kernels(body):
    kept(
        body,
        np.full((100_000, 4) if "Mean" in body else 100_000, 0.7),
        rank=1 if "keepdims" in body else None,
    )


@pytest.mark.parametrize(
    "start", ["h = Identity(x)", "p = MatMul(x, w) h = Add(p, far)", "h = MatMul(x, eye)"]
)
def test_rows_with_an_offset_keep_two_passes(start):
    body = f"""{start} m = ReduceMean(h, a2) d = Sub(h, m) q = Mul(d, d) v = ReduceMean(q, a2) e = Add(v, eps)
        s = Sqrt(e) y = Div(d, s)"""
    weights = {"w": normal(8, 8) / 1000, "far": normal(8) + 1000, "eye": np.eye(8)}
    kept(body, normal(2, 3, 8) + 1000, weights=weights)


def test_a_flat_series_keeps_its_bias_behind_a_layer():
    body = """h = Conv(x, w) m = ReduceMean(h, a2) d = Sub(h, m) q = Mul(d, d) v = ReduceMean(q, a2)
        e = Add(v, eps) s = Sqrt(e) n = Div(d, s) y = Add(n, bias)"""
    kept(body, np.full((1, 4, 2), 1e5), weights={"w": normal(4, 4, 1), "bias": normal(4, 1)})


@pytest.mark.parametrize(("dtype", "level", "rtol"), [(np.float16, 200, 2e-3), (np.float32, 4000, 2e-6)])
@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, w) y = BatchNormalization(c, s, o, mean, var)",
        "c = Conv(x, w) d = Sub(c, column) y = Div(d, seven)",
        "c = Conv(x, w) d = Div(c, seven) y = Sub(d, seventh)",
        "d = Div(x, seven) c = Conv(d, w) y = Sub(c, seventh)",
        "c = Conv(x, w, small) y = Sub(c, column)",
        "d = Add(x, k) y = Sub(d, level)",
        "c = Conv(x, differences) y = Div(c, seven)",
    ],
)
def test_what_cancels_is_not_rounded_anew(body, dtype, level, rtol):
    w = np.array([[3, 5, 1, 7], [2, 9, 4, 1]]).reshape(2, 4, 1) / 16
    weights = {"w": w, "s": [1, 1], "o": [0, 0], "var": [3, 3], "mean": [level] * 2, "small": [0.3, 0.1]}
    weights |= {"column": [[level]] * 2, "seventh": [[level / 7]] * 2, "level": level}
    weights |= {"differences": [[[1], [2], [4], [-7]], [[3], [-5], [1], [1]]]}
    kept(body, np.round(normal(2, 4, 9) * 2) + level, weights=weights, dtype=dtype, rtol=rtol)
