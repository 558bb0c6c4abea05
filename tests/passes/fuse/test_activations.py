import numpy as np
import onnx
import pytest

from tests.support import ORT_ONLY, check, normal, parse

NUMBERS = {
    "zero": 0, "one": 1, "two": 2, "three": 3, "six": 6, "half": 0.5, "sixth": 1 / 6, "fifth": 0.2,
    "minus_three": -3, "root2": 2**0.5, "inverse_root2": 0.5**0.5, "cubic": 0.044715, "slope": 0.7978846,
    "twenty": 20, "near": 1.42, "almost_one": 1.00002,
}  # fmt: skip
SPECIAL = [np.nan, np.inf, 0, -0.0, 3, -3, 100, -100]


def fused(body, opset=20, dtype="float"):
    kind = {"float": np.float32, "float16": np.float16, "double": np.float64}[dtype]
    weights = {name: np.array(value, kind) for name, value in NUMBERS.items()}
    weights |= {"slopes": normal(8, dtype=kind), "wide": normal(3, 1, 8, dtype=kind)}
    weights |= {"deep": np.full((1, 1, 1), 0.5, kind)}
    shape = "?,?,8" if "wide" in body or "deep" in body else "N,8"
    model = parse(f"({dtype}[N,8] x) => ({dtype}[{shape}] y) {{ {body} }}", weights, opset=opset)
    # The PRelu of older onnxruntime releases makes NaN of Inf.
    special = np.nan_to_num(SPECIAL, nan=np.nan, posinf=9) if "slopes" in body else SPECIAL
    feeds = [{"x": normal(5, 8, dtype=kind) * 3}, {"x": np.array([special], kind)}]
    return check(model, feeds=feeds, only=["remove-no-ops", "fuse-activations"], target=ORT_ONLY).ops


ERF = "a = Div(x, root2) e = Erf(a) p = Add(e, one) "
TANH = "s = Add(x, k) a = Mul(slope, s) e = Tanh(a) p = Add(one, e) h = Mul(x, half) y = Mul(h, p)"
RAMP = "a = Add(x, three) c = Clip(a, zero, six) "


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("body", "op"),
    [
        (ERF + "m = Mul(x, p) y = Mul(m, half)", "Gelu"),
        (ERF + "m = Div(p, two) y = Mul(m, x)", "Gelu"),
        ("a = Mul(inverse_root2, x) e = Erf(a) h = Mul(x, half) m = Mul(e, h) y = Add(h, m)", "Gelu"),
        ("c = Pow(x, three) k = Mul(c, cubic) " + TANH, "Gelu"),
        ("b = Mul(cubic, x) c = Mul(x, b) k = Mul(c, x) " + TANH, "Gelu"),
        (RAMP + "m = Mul(x, c) y = Div(m, six)", "HardSwish"),
        (RAMP + "m = Mul(c, sixth) y = Mul(m, x)", "HardSwish"),
        (RAMP + "y = Div(c, six)", "HardSigmoid"),
        ("m = Mul(x, fifth) a = Add(m, half) y = Clip(a, zero, one)", "HardSigmoid"),
        ("c = Clip(x, minus_three, three) d = Div(c, six) y = Add(d, half)", "HardSigmoid"),
        ("h = HardSigmoid<alpha=0.1666667>(x) y = Mul(h, x)", "HardSwish"),
        ("s = Softplus(x) t = Tanh(s) y = Mul(t, x)", "Mish"),
        ("e = Exp(x) a = Add(e, one) s = Log(a) t = Tanh(s) y = Mul(t, x)", "Mish"),
        ("a = Abs(x) b = Add(one, a) y = Div(x, b)", "Softsign"),
        ("c = Greater(x, zero) m = Mul(x, fifth) y = Where(c, x, m)", "LeakyRelu"),
        ("c = Greater(zero, x) m = Mul(slopes, x) y = Where(c, m, x)", "PRelu"),
        ("c = Greater(x, zero) e = Exp(x) s = Sub(e, one) m = Mul(s, two) y = Where(c, x, m)", "Elu"),
        ("m = Mul(x, fifth) y = Max(m, x)", "LeakyRelu"),
        ("r = Relu(x) n = Min(x, zero) m = Mul(n, slopes) y = Add(m, r)", "PRelu"),
        ("r = Relu(x) n = Neg(x) q = Relu(n) m = Mul(q, fifth) y = Sub(r, m)", "LeakyRelu"),
    ],
)
def test_spellings_become_one_operator(body, op, dtype):
    assert fused(body, dtype=dtype) == [op]


@pytest.mark.parametrize(("dtype", "count"), [("float", 1), ("float16", 3)])
def test_softplus_loses_its_threshold_where_it_cannot_overflow(dtype, count):
    assert len(fused("c = Greater(x, twenty) s = Softplus(x) y = Where(c, x, s)", dtype=dtype)) == count


def test_hard_swish_before_opset_14_uses_hard_sigmoid():
    assert fused(RAMP + "m = Mul(x, c) y = Div(m, six)", opset=11) == ["HardSigmoid", "Mul"]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 25, reason="needs a newer onnx")
@pytest.mark.parametrize(("opset", "fuses"), [(23, False), (24, True), (25, False)])
def test_swish_is_fused_where_onnxruntime_runs_it(opset, fuses):
    assert (fused("m = Mul(x, two) s = Sigmoid(m) y = Mul(s, x)", opset=opset) == ["Swish"]) == fuses


def test_a_factor_that_is_left_over_stays():
    assert fused(ERF + "m = Mul(x, p) y = Mul(m, three)") == ["Gelu", "Mul"]


@pytest.mark.parametrize(
    "body",
    [
        "a = Div(x, near) e = Erf(a) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)",
        "a = Div(x, root2) e = Erf(a) p = Add(e, two) m = Mul(x, p) y = Mul(m, half)",
        "a = Div(x, root2) e = Erf(a) p = Add(e, almost_one) m = Mul(x, p) y = Mul(m, half)",
        ERF + "r = Relu(x) m = Mul(r, p) y = Mul(m, half)",
        "c = Pow(x, two) k = Mul(c, cubic) " + TANH,
        "a = Add(x, three) y = Clip(a, zero, six)",
        "h = HardSigmoid(x) y = Mul(h, x)",
        "m = Mul(x, two) y = Max(m, x)",
        "m = Mul(x, deep) y = Max(m, x)",
        "c = Greater(x, one) m = Mul(x, fifth) y = Where(c, x, m)",
        "c = Less(x, zero) m = Mul(x, fifth) y = Where(c, x, m)",
        "c = Greater(x, zero) m = Mul(x, wide) y = Where(c, x, m)",
        "c = Greater(x, two) s = Softplus(x) y = Where(c, x, s)",
        "e = Exp(x) a = Add(e, one) y = Log(a)",
    ],
)
def test_near_misses_stay(body):
    assert len(fused(body)) == body.count(" = ")


def test_operators_that_the_opset_or_the_runtime_lacks_are_not_used():
    assert "Gelu" not in fused(ERF + "m = Mul(x, p) y = Mul(m, half)", opset=19)
    assert "Clip" in fused(RAMP + "y = Div(c, six)", dtype="double")
