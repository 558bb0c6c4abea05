import numpy as np
import pytest

from tests.passes.algebra.support import AWKWARD, becomes
from tests.support import ORT_ONLY

CONSTANTS = "<float zero = {0}, float one = {1}, float two = {2}, float six = {6}, float[1] ones = {1}>"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Add(zero, x) b = Sub(a, zero) c = Mul(ones, b) d = Div(c, one) t = Pow(d, one)", ""),
        ("t = Sub(zero, x)", "Sub"),
        ("t = Div(one, x)", "Div"),
        ("t = Mul(x, zero)", "Mul"),
        ("a = Add(x, zero) t = Reciprocal(a)", "Add Reciprocal"),
        ("t = Max(lowest, x, x)", ""),
        ("t = Min(lowest, x)", "Min"),
        ("t = Sum(x, zero, x)", "Sum"),
        ("a = Neg(x) t = Neg(a)", ""),
        ("a = Sub(x, u) t = Neg(a)", "Sub"),
        ("a = Neg(u) t = Add(a, x)", "Sub"),
        ("a = Neg(u) t = Sub(x, a)", "Add"),
        ("a = Neg(u) t = Sub(a, x)", "Neg Sub"),
        ("a = Relu(x) t = Relu(a)", "Relu"),
        ("a = Relu(x) t = Min(a, six)", "Clip"),
        ("a = Max(one, x) t = Min(a, six)", "Clip"),
        ("a = Max(six, x) t = Min(a, one)", "Clip"),
        ("a = Relu(x) t = Max(a, two)", "Max"),
        ("a = Clip(x, zero, one) t = Clip(a, two, six)", "Clip"),
        ("a = Clip(x, six, one) t = Clip(a, zero, two)", "Clip Clip"),
        ("a = Relu(x) t = Clip(a, zero)", "Clip"),
        ("a = Clip(x, one) t = Relu(a)", "Clip"),
        ("a = HardSigmoid(x) t = Clip(a, zero, one)", "HardSigmoid"),
        ("a = Tanh(x) t = Min(a, one)", "Tanh Min"),
        ("a = Reciprocal(u) t = Mul(a, x)", "Div"),
        ("a = Div(one, u) t = Div(x, a)", "Mul"),
        ("a = Reciprocal(u) b = Mul(a, x) t = Floor(b)", "Reciprocal Mul Floor"),
        ("a = Abs(x) b = Sqrt(a) t = Pow(b, two)", "Abs"),
        ("b = Sqrt(x) t = Mul(b, b)", "Sqrt Mul"),
    ],
)
def test_floats(body, expected):
    text = f"(float[N] x, float[N] u) => (float[N] y) {CONSTANTS} {{ {body} y = Atan(t) }}"
    feeds = [{"x": AWKWARD, "u": AWKWARD[::-1].copy()}, {"x": AWKWARD, "u": AWKWARD}]
    if "Reciprocal(u)" in body or "Div(one, u)" in body:
        feeds = [{name: values[:-1] for name, values in feeds[1].items()}]
    becomes(f"{expected} Atan", text, {"lowest": np.float32(-np.inf)}, feeds=feeds)


@pytest.mark.parametrize("shape", [(3, 4), (1, 1, 4)])
def test_a_neutral_operand_that_enlarges_stays(shape):
    text = f"(float[4] x) => (float{list(shape)} y) {{ t = Mul(x, k) y = Atan(t) }}"
    becomes(None, text, {"k": np.ones(shape, np.float32)})


@pytest.mark.parametrize(
    "move",
    ["DepthToSpace<blocksize=2>(a)", "Trilu(a)", "Compress(a, first)", "ReduceMin(a)", "Sinh(a)", "Atan(a)"],
)
def test_a_divisor_shows_the_sign_of_a_zero_that_was_passed_on(move):
    body = f"a = Add(x, zero) b = {move} t = Reciprocal(b) u = Atan(t) y = Flatten(u)"
    text = f"(float[1,4,1,1] x) => (float[?,?] y) <float zero = {{0}}, bool[1] first = {{1}}> {{ {body} }}"
    becomes(None, text, feeds=[{"x": np.full((1, 4, 1, 1), -0.0, np.float32)}])


@pytest.mark.parametrize(
    ("move", "op"), [("DepthToSpace<blocksize=2>(a)", "DepthToSpace"), ("Tile(a, ones)", "Tile")]
)
def test_bounds_survive_any_copy(move, op):
    body = f"a = Abs(x) b = {move} y = Relu(b)"
    becomes(
        f"Abs {op}", f"(float[1,4,1,1] x) => (float[1,?,?,?] y) <int64[4] ones = {{1,2,1,1}}> {{ {body} }}"
    )


def test_a_dynamic_dim_may_be_one():
    text = "(float[N] x) => (float[4] y) { t = Add(x, k) y = Atan(t) }"
    becomes(None, text, {"k": np.zeros(4, np.float32)}, feeds=[{"x": np.ones(1, np.float32)}])


@pytest.mark.parametrize(("opset", "expected"), [(11, None), (12, "Clip")])
def test_double_clip_needs_its_kernel(opset, expected):
    text = "(double[N] x) => (double[N] y) <double six = {6}> { a = Relu(x) y = Min(a, six) }"
    becomes(expected, text, opset=opset)


def test_clip_bounds_as_attributes():
    becomes("Clip", "(float[N] x) => (float[N] y) { a = Relu(x) y = Clip<max=1.5>(a) }", opset=9)


@pytest.mark.parametrize(
    ("body", "rank", "expected"),
    [
        ("t = ReduceMax<axes=[2], keepdims=0>(x) y = ReduceMax<axes=[-1], keepdims=0>(t)", 1, "ReduceMax"),
        ("t = ReduceMean<axes=[0], keepdims=0>(x) y = ReduceMean<axes=[0], keepdims=0>(t)", 1, None),
        ("t = ReduceMean<axes=[1], keepdims=0>(x) y = ReduceMean<axes=[1], keepdims=0>(t)", 1, "ReduceMean"),
        ("t = ReduceSum<axes=[1]>(x) y = ReduceSum<axes=[2]>(t)", 3, "ReduceSum"),
        ("t = ReduceSum<axes=[1]>(x) y = ReduceSum<axes=[2], keepdims=0>(t)", 2, None),
        ("t = ReduceSum<axes=[1]>(x) y = ReduceMax<axes=[2]>(t)", 3, None),
        ("t = ReduceSum<axes=[1,2]>(x) y = Div(t, twelve)", 3, "ReduceMean"),
        ("t = ReduceSum<axes=[2]>(x) y = Mul(quarter, t)", 3, "ReduceMean"),
        ("t = ReduceSum<axes=[1]>(x) y = Mul(quarter, t)", 3, None),
        ("t = ReduceL2<axes=[1]>(x) y = Mul(t, t)", 3, "ReduceSumSquare"),
    ],
)
def test_reductions(body, rank, expected):
    constants = "<float twelve = {12}, float quarter = {0.25}>"
    becomes(
        expected,
        f"(float[N,3,4] x) => (float[{','.join('?' * rank)}] y) {constants} {{ {body} }}",
        opset=11,
        target=ORT_ONLY,
    )


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        ("a, b = Split<axis=1>(x)", "Reshape ReduceL2"),
        (
            "a = Slice<starts=[0,1], ends=[3,9], axes=[1,2]>(x)"
            " b = Slice<starts=[3,1], ends=[6,9], axes=[1,2]>(x)",
            "Slice Reshape ReduceL2",
        ),
        ("a = Slice<starts=[0], ends=[3], axes=[1]>(x) b = Slice<starts=[2], ends=[5], axes=[1]>(x)", None),
    ],
)
def test_magnitude_of_halves(cut, expected):
    body = f"{cut} p = Mul(a, a) q = Pow(b, two) s = Add(q, p) y = Sqrt(s)"
    becomes(expected, f"(float[N,6,5] x) => (float[N,3,?] y) <float two = {{2}}> {{ {body} }}", opset=9)


@pytest.mark.parametrize(
    ("cube", "expected"),
    [
        ("p = Mul(b, x) q = Mul(x, p) c = Mul(x, q)", "Mul Mul Add Mul Sigmoid Mul"),
        ("p = Pow(x, three) c = Mul(p, b)", None),
        ("p = Mul(x, x) q = Mul(x, p) c = Mul(x, q)", None),
    ],
)
def test_tanh_gelu_that_no_runtime_fuses(cube, expected):
    becomes(
        expected,
        f"""(float[N] x) => (float[N] y)
        <float a = {{0.7979}}, float b = {{0.0447}}, float one = {{1}},
        float half = {{0.5}}, float three = {{3}}> {{
        {cube} s = Add(x, c) u = Mul(a, s) t = Tanh(u) g = Add(one, t) h = Mul(half, g) y = Mul(x, h) }}""",
    )


def test_magnitude_of_halves_that_were_squared_together():
    body = "p = Mul(x, x) a, b = Split<axis=1>(p) s = Add(a, b) y = Sqrt(s)"
    becomes("Reshape ReduceL2", f"(float[N,6,5] x) => (float[N,3,5] y) {{ {body} }}", opset=11)
    becomes(None, f"(float[N,6,5] x) => (float[N,3,5] y) {{ {body.replace('Mul', 'Add')} }}", opset=11)


@pytest.mark.parametrize(
    ("shape", "first", "rank"),
    [("N,2048,1", "Sin", 3), ("N,H,W,1", "Sin", 4), ("N,T,1", "Sin", 0), ("N,2048,1", "Erf", 0)],
)
def test_a_number_beside_a_long_column_gets_its_rank(shape, first, rank):
    text = f"(float[{shape}] x) => (float[{shape}] y) <float k = {{3}}> {{ t = {first}(x) y = Sub(k, t) }}"
    (constant,) = becomes(None, text, rtol=0).model.graph.initializer
    assert len(constant.dims) == rank
