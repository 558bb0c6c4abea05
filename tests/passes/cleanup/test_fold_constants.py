import tracemalloc

import numpy as np
import pytest

from onnxfold.collector import collector_paused
from tests.support import check, normal, parse, rewritten

ONLY = {"only": ["fold-constants"]}


def added(nodes, weights=None, **options):
    """Return a model that adds the sum of the constant `k` to its input."""
    tail = "m = Mul(x, k) s = ReduceSum<keepdims=0>(m) y = Add(x, s)"
    text = f"(float[1] x) => (float[1] y) {{ {nodes} {tail} }}"
    return parse(text, weights, **options)


def folded(model, **options):
    return check(model, options={"fold-constants": options}, **ONLY).ops[:-3]


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose(w) k = Neg(t)",
        "t = Softmax(w) k = MatMul(t, w)",
        "a, b = Split<num_outputs=2>(w) k = Sub(a, b)",
        "i = NonZero(w) k = Cast<to=1>(i)",
        "a = Constant<value_float=1.5>() b = Constant<value_floats=[2.0,-3.0]>() k = Mul(a, b)",
        """n = Constant<value_int=3>() c = Constant<value = bool {1}>()
           k = Loop(n, c, w) <body = b (int64 i, bool go, float[4,4] v) => (bool more, float[4,4] u) {
               more = Identity(go) u = Add(v, w) }>""",
    ],
)
def test_nodes_on_constants_fold(nodes):
    assert folded(added(nodes, {"w": normal(4, 4)})) == []


def test_growth_is_limited_and_the_limit_can_be_raised():
    model = added("k = Expand(w, shape)", {"w": normal(100, 1), "shape": [100, 100]})
    assert folded(model) == ["Expand"]
    assert folded(model, max_growth=40_000) == []


def test_a_huge_result_is_never_computed():
    model = added("t = Tile(w, repeats) k = ReduceMax(t)", {"w": normal(1, 1), "repeats": [10**6, 10**6]})
    assert rewritten(model, **ONLY).ops[:2] == ["Tile", "ReduceMax"]


def test_reaching_the_cap_on_work_is_reported():
    model = added("k = MatMul(w, w)", {"w": normal(16, 16)})
    result = rewritten(model, options={"fold-constants": {"max_work": 4000}}, **ONLY)
    assert result.ops[0] == "MatMul"
    assert "cap" in next(iter(result.log.notes))


def test_a_weight_that_is_still_read_is_not_copied():
    weights = {"w": normal(100, 100)}
    assert folded(added("k = Transpose(w)", weights)) == []
    assert folded(added("t = Transpose(w) u = Mul(x, w) k = Add(t, u)", weights)) == [
        "Transpose",
        "Mul",
        "Add",
    ]


def test_readers_that_together_use_up_a_weight_fold_together():
    nodes = "a = Slice(w, zero, half) b = Slice(w, half, all) k = Concat<axis=0>(b, a)"
    assert folded(added(nodes, {"w": normal(200, 100), "zero": [0], "half": [100], "all": [200]})) == []


@pytest.mark.parametrize(
    "nodes",
    [
        "k = RandomUniformLike(w)",
        "k = Bernoulli(w)",
        "k = Dropout(w, half, yes)",
        "k = DequantizeLinear(q, half)",
        "i = QuantizeLinear(w, half) k = DequantizeLinear(i, half)",
        "k = Cast<to=1>(q)",
        "k = vendor.Op(w)",
    ],
)
def test_random_quantized_and_unknown_nodes_stay(nodes):
    weights = {"w": normal(4), "half": np.float32(0.5), "yes": True, "q": np.ones(999, np.int8)}
    assert rewritten(added(nodes, weights, domains=["vendor"]), **ONLY).rules == {}


def test_an_endless_loop_is_not_run():
    nodes = """k = Loop("", yes, w) <body = b (int64 i, bool go, float[4] v) => (bool more, float[4] u) {
        more = Identity(go) u = Neg(v) }>"""
    assert rewritten(added(nodes, {"w": normal(4), "yes": True}), **ONLY).ops[0] == "Loop"


def test_an_overridable_initializer_is_no_constant():
    model = parse("(float[2] k) => (float[2] y) { y = Neg(k) }", {"k": normal(2)})
    assert check(model, feeds=[{}, {"k": normal(2, seed=1)}]).ops == ["Neg"]


def test_float16_arithmetic_is_rounded_once_at_its_end():
    text = """(float16[1] x) => (float16[1] y) {
        e = Exp(w) s = ReduceSum(e) k = Log(s) y = Concat<axis=0>(k) }"""
    result = check(parse(text, {"w": np.float16([0, -9.3])}), **ONLY)
    assert result.weight("y") == pytest.approx(np.exp(-9.3), rel=1e-2)  # Rounding the sum would give 0.


def test_a_shape_that_only_onnx_infers_bounds_the_fold():
    bounds = {"a": np.float32(0), "step": np.float32(0.5)}
    assert folded(added("k = Range(a, b, step)", bounds | {"b": np.float32(4)})) == []
    assert rewritten(added("k = Range(a, b, step)", bounds | {"b": np.float32(1e11)}), **ONLY).rules == {}


@pytest.mark.parametrize(("length", "ops"), [(3, []), (5000, ["Tile"])])
def test_strings_count_with_their_length(length, ops):
    weights = {"text": np.array(["a" * length], object), "repeats": [100]}
    assert check(parse("() => (string[100] y) { y = Tile(text, repeats) }", weights), **ONLY).ops == ops


def test_a_chain_of_concats_does_not_keep_each_step_in_memory():
    steps, width = 600, 256
    weights = {f"c{step}": normal(width) + step for step in range(steps + 1)}
    nodes = " ".join(f"k{step + 1} = Concat<axis=0>(k{step}, c{step + 1})" for step in range(steps))
    model = added(f"k0 = Neg(c0) {nodes} k = Neg(k{steps})", weights)
    with collector_paused():
        tracemalloc.start()
        try:
            result = rewritten(model, only=["merge-twins", "fold-constants"])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert "Concat" not in result.ops
    assert peak < 12 * steps * width * 4
