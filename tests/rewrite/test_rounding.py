"""What the analysis of rounding lets pass, and that no rule gets round it."""

import numpy as np
import pytest

from onnxfold.ir.from_proto import model_from_proto
from onnxfold.rewrite import Pass, Phase, Plan, Selected, rewrite
from onnxfold.rewrite.rounding import sensitivity
from onnxfold.rewrite.rounding.learned import are_learned
from tests.support import ORT_ONLY, check, normal, parse, rewritten

WEIGHTS = {"w": normal(4, 4, 3), "s": normal(4), "o": normal(4, seed=1), "m": normal(4, seed=2)}
WEIGHTS |= {"var": np.abs(normal(4, seed=3)), "head": normal(6, 5), "bias": normal(5), "last": np.array([-1])}
WEIGHTS |= {name: np.float32(v) for name, v in {"k": 0.3, "two": 2, "eps": 1e-5}.items()}
WEIGHTS |= {"top": np.array([3])}
LAYER = "c = Conv(x, w) n = BatchNormalization(c, s, o, m, var) "


def model(body, out="int64[?,?,?]", **options):
    return parse(f"(float[2,4,8] x) => ({out} y) {{ {body} }}", WEIGHTS, **options)


@pytest.mark.parametrize(
    ("tail", "out"),
    [
        ("y = ArgMax<axis=1>(n)", "int64[?,?,?]"),
        ("r = Relu(n) p = MatMul(r, head) q = Add(p, bias) t = Softmax(q) y = ArgMax(t)", "int64[?,?,?]"),
        ("r = Relu(n) p = MatMul(r, head) y = Floor(p)", "float[?,?,?]"),
        ("g = Sigmoid(n) y = Greater(g, k)", "bool[?,?,?]"),
        (
            "b = Transpose<perm=[0,2,1]>(n) g = Sigmoid(n) y = NonMaxSuppression(b, g, top, k, k)",
            "int64[?,?]",
        ),
    ],
)
def test_learned_layers_fold_before_ties_and_thresholds(tail, out):
    assert "BatchNormalization" not in check(model(LAYER + tail, out)).ops


@pytest.mark.parametrize("tail", ["y = Round(n)", "r = Relu(n) y = acme.Unknown(r)"])
def test_steps_everywhere_and_unknown_operators_are_not_left_to_chance(tail):
    assert "BatchNormalization" in rewritten(model(LAYER + tail, "float[?,?,?]", domains=["acme"])).ops


def test_scales_merge_before_the_root_of_a_variance():
    body = """a = Mul(x, k) h = Mul(a, k) mean = ReduceMean(h, last) d = Sub(h, mean) q = Pow(d, two)
        v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e) y = Div(d, r)"""
    assert check(model(body, "float[?,?,?]")).counts["Mul"] == 1


@pytest.mark.parametrize("lookup", ["Gather(head, i)", "Slice(head, i, top)"])
def test_rows_of_a_learned_table_are_inexact(lookup):
    body = f"r = {lookup} a = Mul(r, k) b = Mul(a, k) s2 = Add(b, r) y = ArgMax<axis=1>(s2)"
    source = parse(f"(int64[1] i) => (int64[?,?] y) {{ {body} }}", WEIGHTS)
    assert check(source, feeds=[{"i": np.array([1])}]).counts["Mul"] == 0


def test_maxima_merge_before_a_tie():
    body = "a = ReduceMax<axes=[2]>(x) b = ReduceMax<axes=[1]>(a) y = ArgMax(b)"
    assert check(model(body, opset=13), target=ORT_ONLY).ops == ["ReduceMax", "ArgMax"]


def test_softsign_is_not_fused_before_a_step():
    """onnxruntime multiplies by the reciprocal, which rounds twice."""
    body = "a = Abs(x) b = Add(a, one) s = Div(x, b) m = Mul(s, b) y = Floor(m)"
    source = parse(f"(float[256] x) => (float[256] y) <float one = {{1}}> {{ {body} }}")
    assert "Softsign" not in check(source, feeds=[{"x": np.arange(256, dtype=np.float32)}], rtol=0).ops


def test_a_value_that_takes_over_readers_takes_their_hazard():
    body = "a = Mul(x, k) b = Mul(a, k) u = Neg(b) v = Neg(u) f = Floor(v) y = Add(f, b)"
    assert check(model(body, "float[?,?,?]"), rtol=0).counts["Mul"] == 2


@pytest.mark.parametrize(
    ("phase", "exact", "reader", "fires"),
    [
        (Phase.SIMPLIFY, False, "Floor", False),
        (Phase.SIMPLIFY, False, "Tanh", True),
        (Phase.SIMPLIFY, True, "Floor", True),
        (Phase.LOWER, False, "Floor", True),
    ],
)
def test_a_new_rule_is_held_back_unless_exact_or_requested(phase, exact, reader, fires):
    definition = Pass("double", phase, "")
    definition.rule("Mul", exact=exact)(lambda node, build: build.op("Add", node.inputs[0], node.inputs[0]))
    source = model_from_proto(model(f"a = Mul(x, two) y = {reader}(a)", "float[?,?,?]"))
    assert bool(rewrite(source, Plan([Selected(definition)], debug=True)).rewrites) == fires


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (normal(64, 64), True),
        (normal(4, 3), True),
        (normal(64, 64, dtype=np.float16) / 16, True),
        (np.abs(normal(64, 64)), False),
        (np.round(normal(64, 64), 3), False),
        (np.round(normal(64, 64) * 3) / 7, False),
        (np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8).astype(np.float32), False),
        (
            np.float32([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]),
            False,
        ),
        (np.float32([np.nan, np.inf, 0] * 8), False),
        (np.zeros((0, 4), np.float32), False),
    ],
)
def test_which_weights_count_as_learned(weights, expected):
    assert are_learned(weights) == expected


def test_the_work_is_linear(monkeypatch):
    calls = []
    can_round = sensitivity._can_round
    monkeypatch.setattr(sensitivity, "_can_round", lambda value: calls.append(None) or can_round(value))

    def work(blocks):
        block = "a# = Mul(v#, k) b# = Mul(a#, k) v@ = Tanh(b#) "
        body = "".join(block.replace("#", str(i)).replace("@", str(i + 1)) for i in range(blocks))
        calls.clear()
        result = rewritten(model(f"v0 = Relu(x) {body} y = ArgMax(v{blocks})"))
        assert result.counts["Mul"] == 2 * blocks
        return len(calls)

    assert work(600) < 4.1 * work(150)
