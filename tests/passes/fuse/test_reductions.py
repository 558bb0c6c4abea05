import numpy as np
import pytest

from tests.support import ORT_ONLY, check, normal, parse

WEIGHTS = {"two": np.float32(2), "floor": np.float32(-np.inf), "one": np.float32(1)}
WEIGHTS |= {"a1": np.array([1]), "a2": np.array([2])}
SHIFTED = "m = ReduceMax(x, a1) s = Sub(x, m) e = Exp(s) "


def fused(body, opset=18, scale=1, only=("fuse-reductions",)):
    model = parse(f"(float[N,4,4] x) => (float[N,?,?] y) {{ {body} }}", WEIGHTS, opset=opset)
    return check(
        model,
        feeds=[{"x": normal(n, 4, 4) * scale} for n in (1, 3)],
        only=["remove-no-ops", *only],
        target=ORT_ONLY,
    ).ops


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("p = Pow(x, two) s = ReduceSum(p, a1) y = Sqrt(s)", "ReduceL2"),
        ("p = Mul(x, x) y = ReduceSum(p, a1)", "ReduceSumSquare"),
        ("p = Abs(x) y = ReduceSum(p, a2)", "ReduceL1"),
        (SHIFTED + "t = ReduceSum(e, a1) y = Div(e, t)", "Softmax"),
        (SHIFTED + "t = ReduceSum(e, a1) r = Reciprocal(t) y = Mul(r, e)", "Softmax"),
        (SHIFTED + "t = ReduceSum(e, a1) l = Log(t) y = Sub(s, l)", "LogSoftmax"),
        (
            """m = ReduceMax<keepdims=0>(x, a1) f = Max(floor, m) u = Unsqueeze(f, a1) s = Sub(x, u)
            e = Exp(s) t = ReduceSum<keepdims=0>(e, a1) v = Unsqueeze(t, a1) y = Div(e, v)""",
            "Softmax",
        ),
    ],
)
def test_spellings_become_one_operator(body, op):
    assert fused(body, scale=100) == [op]


def test_softmax_over_a_middle_axis_is_transposed_before_opset_13():
    body = "m = ReduceMax<axes=[1]>(x) s = Sub(x, m) e = Exp(s) t = ReduceSum<axes=[1]>(e) y = Div(e, t)"
    assert fused(body, opset=11) == ["Transpose", "Softmax", "Transpose"]


@pytest.mark.parametrize(
    "body",
    [
        SHIFTED + "t = ReduceSum(e, a2) y = Div(e, t)",
        SHIFTED + "t = ReduceSum<keepdims=0>(e, a1) v = Unsqueeze(t, a2) y = Div(e, v)",
    ],
)
def test_near_misses_stay(body):
    assert len(fused(body)) == body.count(" = ")


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("e = Exp(x) t = ReduceSum(e, a1) y = Div(e, t)", "Softmax"),
        ("s = Softmax<axis=1>(x) y = Log(s)", "LogSoftmax"),
        ("e = Exp(x) a = Add(e, one) y = Log(a)", "Softplus"),
        ("n = Neg(x) e = Exp(n) a = Add(e, one) y = Reciprocal(a)", "Sigmoid"),
        ("e = Exp(x) t = ReduceSum(e, a1) y = Log(t)", "ReduceLogSumExp"),
        ("n = ReduceL2(x, a1) y = Div(x, n)", "LpNormalization"),
    ],
)
def test_formulas_that_can_overflow_are_fused_only_on_request(body, op):
    assert op not in fused(body, scale=100)
    assert fused(body, only=["fuse-reductions", "fuse-unguarded"]) == [op]
