"""Models that onnxruntime runs although they stretch the specification, or hold code that cannot run."""

import numpy as np
import pytest

from tests.passes.shapes.shape_cases import CONSTANTS, PASSES, operand, simplified
from tests.support import check, normal, parse

X = "(float[N,T,4] x) => (float[?,?,?] y)"
DIMS = "s = Shape(x) t = Gather(s, one) f = Gather(s, two)"
FAILING = [
    "u = Add(f, f) r, i = TopK(x, u)",
    "u = Sub(f, f) v = Div(f, u) w = Cast<to=1>(v) r = Add(x, w)",
    "r = Slice(x, zero, one, f)",
    "u = Concat<axis=0>(f, f) r = Pad(x, u)",
    "u = Sub(three, f) v = Concat<axis=0>(u, u, f) r = Reshape(x, v)",
    "u = Sub(two, f) v = Concat<axis=0>(u, f, f) r = Reshape(x, v)",
    "u = Concat<axis=0>(one, back, f) v = Reshape(three, u) r = Cast<to=1>(v)",
    "u = Sub(f, one) r = Expand(x, u)",
]


def without_failing_runs(text, *shape, dtype=np.float32):
    """Check one feed only, as an older onnxruntime ends the process on a division by zero."""
    weights = {name: np.int64(value) for name, value in CONSTANTS.items() if name in text}
    return check(parse(text, weights), feeds=[{"x": normal(*shape, dtype=dtype)}], only=PASSES)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_a_backward_slice_to_the_largest_integer_still_loads(end):
    text = f"{X} {{ {DIMS} b = Sub(f, one) r = Slice(x, b, last, two, back) y = Add(r, x) }}"
    result = simplified(text, {"last": np.int64([end])})
    assert operand(result, 2, node=0) == [-(2**63)]


def test_a_vector_does_not_rule_out_the_branch_before_a_gemm():
    text = """(float[N,4] x) => (float[?,?] y) { n = Shape<end=1>(x) c = Equal(n, one)
        r = If(c) <then_branch = a () => (float[] p) { p = Squeeze(x, zero) },
                   else_branch = b () => (float[] q) { q = Neg(x) }>
        y = Gemm(r, w) }"""
    assert "If" in simplified(text, {"w": normal(4, 2)}).ops


def test_an_empty_cache_of_another_batch_size_keeps_its_own():
    model = parse("""(float[M,P] past, float[N,T] x) => (float[?,?] c, int64[1] y) {
        c = Concat<axis=1>(past, x) a = Shape<end=1>(past) b = Shape<end=1>(x) y = Sub(a, b) }""")
    check(model, feeds=[{"past": normal(1, 0), "x": normal(3, 2)}])


def test_a_size_beside_minus_one_may_be_zero_under_allowzero():
    simplified("""(float[N,2,4] x, float[M] z) => (float[?,?] y) {
        n = Shape(z) u = Concat<axis=0>(n, back) r = Reshape<allowzero=1>(x, u)
        b = Greater(n, zero) c = Cast<to=1>(b) e = Shape(r) k = Cast<to=1>(e) w = Add(k, c)
        y = Unsqueeze(w, zero) }""")


@pytest.mark.parametrize("body", FAILING)
def test_a_branch_that_cannot_run_does_not_stop_the_model_from_loading(body):
    text = f"""{X} {{ {DIMS} c = Equal(t, one)
        y = If(c) <then_branch = a () => (float[?,?,?] r) {{ {body} }},
                   else_branch = b () => (float[?,?,?] q) {{ q = Neg(x) }}> }}"""
    assert without_failing_runs(text, 2, 3, 4).ops == ["Neg"]


@pytest.mark.parametrize("body", FAILING)
def test_a_loop_that_cannot_run_makes_no_trip(body):
    text = f"""{X} {{ {DIMS} n = Squeeze(t)
        z = Loop(n, "", x) <body = b (int64 j, bool c, float[?,?,?] a) => (bool d, float[?,?,?] r) {{
            d = Identity(c) {body} }}>
        y = Neg(z) }}"""
    assert without_failing_runs(text, 2, 0, 4).ops == ["Neg"]


def test_a_zero_divisor_stays_hidden_in_an_empty_tensor():
    text = """(int64[N,T] x) => (int64[?,?] y) {
        s = Shape(x) z = ConstantOfShape<value = int64[1] {0}>(s) y = Div(x, z) }"""
    assert "ConstantOfShape" in without_failing_runs(text, 0, 3, dtype=np.int64).ops


def test_the_last_trip_may_end_in_another_shape():
    model = parse(
        """(float[2,4] x, int64 n) => (int64[?] y) {
        r = Loop(n, "", x) <body = b (int64 i, bool c, float[?,4] a) => (bool d, float[?,4] e) {
            d = Identity(c) v = Reshape(a, target) e = Concat<axis=0>(v, v) }>
        y = Shape(r) }""",
        {"target": np.int64([2, 4])},
    )
    check(model, feeds=[{"x": normal(2, 4), "n": np.array(trips, np.int64)} for trips in (0, 1)])


@pytest.mark.parametrize(
    "body", ["y = Min(t, big)", "y = Div(t, big)", "y = Mod(t, big)", "c = Less(t, big) y = Cast<to=7>(c)"]
)
def test_an_axis_may_exceed_a_large_constant(body):
    text = f"(float[N,T] x) => (int64[1] y) {{ t = Shape<start=1>(x) {body} }}"
    check(parse(text, {"big": np.int64([2 * 10**9])}), feeds=[{"x": np.empty((0, 3 * 10**9), np.float32)}])


def test_a_size_in_one_branch_may_wrap_around_outside_it():
    model = parse("""(int64[1] k, bool c) => (int64[1] y, int64[1] z) {
        z = If(c) <then_branch = a () => (int64[1] p) { f = ConstantOfShape(k) p = Shape(f) },
                   else_branch = b () => (int64[1] q) { q = Neg(k) }>
        n = Cast<to=6>(k) y = Cast<to=7>(n) }""")
    check(model, feeds=[{"k": np.int64([2**32 + 5]), "c": np.array(False)}])


@pytest.mark.parametrize(
    "body",
    [
        'r = Resize(x, "", thrice)',
        'r = Resize(x, "", channels)',
        "r = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)",
    ],
)
@pytest.mark.parametrize("length", ["T", 2**24 + 3])
def test_a_size_that_is_computed_in_float32_may_be_rounded(body, length):
    text = f"(float[N,1,{length}] x) => (int64[1] y) {{ {body} y = Shape<start=2>(r) }}"
    model = parse(text, {"thrice": np.float32([1, 1, 3]), "channels": np.float32([1, 2, 1])})
    check(model, feeds=[{"x": np.empty((0, 1, 2**24 + 3), np.float32)}])


@pytest.mark.parametrize(
    "body",
    [
        "r = Slice(x, zero, billion, one) y = Shape(r)",
        "r = Slice(x, one, last, one) q = Slice(r, zero, billion, one) y = Shape(q)",
        "s = Shape(x) h = Div(s, four) y = Min(h, half)",
    ],
)
def test_an_axis_may_be_longer_than_a_billion(body):
    numbers = {"zero": 0, "one": 1, "four": 4, "half": 5 * 10**8, "billion": 10**9, "last": 2**63 - 1}
    model = parse(
        f"(float[N,T] x) => (int64[2] y) {{ {body} }}", {k: np.int64([v]) for k, v in numbers.items()}
    )
    check(model, feeds=[{"x": np.empty((0, 3 * 10**9), np.float32)}])


def test_a_billion_rows_that_no_memory_holds_are_all_rows():
    text = "(float[N,512] x) => (float[?,?] y) { r = Slice(x, zero, billion) y = Neg(r) }"
    assert check(parse(text, {"zero": np.int64([0]), "billion": np.int64([10**9])})).ops == ["Neg"]
