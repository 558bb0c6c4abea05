import numpy as np
import pytest

from tests.support import check, normal, parse, rewritten

WEIGHTS = {"half": np.float32(0.5), "yes": True, "no": False, "none": np.zeros(0, np.int64)}


def through(node):
    return parse(f"(float[N,2,4] x, bool live) => (float[?,?,?] y) {{ {node} y = Sin(t) }}", WEIGHTS)


@pytest.mark.parametrize(
    "node",
    [
        "t = Identity(x)",
        "t, mask = Dropout(x, half, no)",
        "t = Cast<to=1>(x)",
        "t = CastLike(x, half)",
        "t = Transpose<perm=[0,1,2]>(x)",
        "t = Concat<axis=1>(x)",
        "t = Max(x)",
        "t = Split<num_outputs=1>(x)",
        "t = AveragePool<kernel_shape=[1]>(x)",
        "t = ReduceSum<noop_with_empty_axes=1>(x, none)",
    ],
)
def test_no_ops_go(node):
    assert check(through(node), only=["remove-no-ops"], rtol=0).ops == ["Sin"]


@pytest.mark.parametrize(
    "node",
    [
        "t = Dropout(x, half, yes)",
        "t = Dropout(x, half, live)",
        "d, mask = Dropout(x) t = Where(mask, d, half)",
        "h = Cast<to=10>(x) t = Cast<to=1>(h)",
        "t = Transpose(x)",
        "t = MaxPool<kernel_shape=[1], strides=[2]>(x)",
        "t = ReduceSum(x)",
        "t = ReduceL2<noop_with_empty_axes=1>(x)",
    ],
)
def test_near_no_ops_stay(node):
    assert rewritten(through(node), only=["remove-no-ops"]).rules == {}


@pytest.mark.parametrize(
    ("a", "b", "merges"),
    [
        ("Elu(x)", "Elu<alpha=1.0>(x)", True),
        ("Mul(x, half)", "Mul(half, x)", True),
        ("Elu(x)", "Elu<alpha=0.5>(x)", False),
        ("Sub(x, half)", "Sub(half, x)", False),
        ("RandomNormalLike(x)", "RandomNormalLike(x)", False),
        ("Dropout(x, half, yes)", "Dropout(x, half, yes)", False),
        ("vendor.Draw(x)", "vendor.Draw(x)", False),
    ],
)
def test_twins(a, b, merges):
    text = f"(float[N] x) => (float[N] y) {{ a = {a} b = {b} c = Sin(a) d = Sin(b) y = Sub(c, d) }}"
    result = (check if merges else rewritten)(parse(text, WEIGHTS, domains=["vendor"]), only=["merge-twins"])
    assert len(result.ops) == (3 if merges else 5)


def test_a_branch_reuses_an_outer_twin_and_never_one_from_the_other_branch():
    text = """(float[2] x, bool c) => (float[2] y, float[2] s) { s = Sin(x)
        y = If(c) <then_branch = a () => (float[2] p) { t = Sin(x) u = Cos(x) p = Add(t, u) },
                   else_branch = b () => (float[2] q) { v = Cos(x) q = Neg(v) }> }"""
    counts = check(parse(text), only=["merge-twins"]).counts
    assert (counts["Sin"], counts["Cos"]) == (1, 2)


def test_a_node_that_read_a_value_alone_is_found_by_a_later_twin(monkeypatch):
    monkeypatch.setattr("onnxfold.rewrite.driver.MAX_CONFIRMATIONS", 0)
    text = "(float[2] x) => (float[2] y) { a = Sin(x) c = Cos(a) b = Sin(x) d = Cos(b) y = Sub(c, d) }"
    assert check(parse(text), only=["merge-twins"]).ops == ["Sin", "Cos", "Sub"]


def differing_last(array):
    return np.append(array[:-1], array[-1:] + 1)


@pytest.mark.parametrize(
    ("a", "b", "stored"),
    [
        (normal(3), normal(3), 1),
        (normal(900), normal(900), 1),
        (normal(900), differing_last(normal(900)), 2),
        (np.zeros(900, np.float32), -np.zeros(900, np.float32), 2),
        (normal(9000), normal(9000), 1),
        (normal(9000), differing_last(normal(9000)), 2),
        (np.float32([0.0]), np.float32([-0.0]), 2),
        (np.float32([2]), np.float32(2), 2),
    ],
)
def test_equal_constants_are_stored_once(a, b, stored):
    model = parse("(float[1] x) => (float[?] y) { p = Div(x, a) y = Div(p, b) }", {"a": a, "b": b})
    assert len(check(model, only=["merge-constants"], rtol=0).model.graph.initializer) == stored


def test_equal_quantizers_each_stay_on_their_branch():
    text = """(float[N,3] x) => (float[N,3] y) <float s = {0.1}, float t = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) e = DequantizeLinear(q, t, z)
        p = QuantizeLinear(x, t, z) f = DequantizeLinear(p, t, z) y = Sum(d, e, f) }"""
    counts = check(parse(text)).counts
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (2, 3)
