import numpy as np
import pytest
from onnx import TensorProto

from tests.passes.algebra.support import AWKWARD, becomes

SAMPLES = {
    "bool": np.array([True, False]),
    "uint8": np.array([0, 1, 200, 255], np.uint8),
    "int32": np.array([-(2**31), -1, 0, 256, 2**24 + 1], np.int32),
    "int64": np.array([-(2**40), -1, 0, 300, 2**32, 2**53 + 1]),
    "float16": np.array([0.1, -2.5, 65504, np.nan], np.float16),
    "float": np.array([0.1, -0.5, 2.5, 70000, 1e-30], np.float32),
}


@pytest.mark.parametrize(
    ("types", "casts"),
    [
        ("bool int64 bool", 0),
        ("bool int32 float", 1),
        ("uint8 float16 uint8", 0),
        ("uint8 int8 int32", 2),
        ("int32 int64 int32", 0),
        ("int32 double int64", 1),
        ("int32 float int32", 2),
        ("int32 uint32 int64", 2),
        ("int64 int32 int8", 1),
        ("int64 int32 int64", 2),
        ("int64 int32 bool", 2),
        ("int64 double int64", 2),
        ("int64 bool int64", 2),
        ("float16 float float16", 0),
        ("float double float16", 1),
        ("float float16 float", 2),
        ("float int64 bool", 2),
    ],
)
def test_cast_chains(types, casts):
    first, middle, last = types.split()
    to = [TensorProto.DataType.Value(name.upper()) for name in (middle, last)]
    text = f"({first}[N] x) => ({last}[N] y) {{ a = Cast<to={to[0]}>(x) y = Cast<to={to[1]}>(a) }}"
    becomes("Cast " * casts or "Identity", text, feeds=[{"x": SAMPLES[first]}], rtol=0)


def test_casts_cancel_across_a_transpose():
    text = "(float16[N,3] x) => (float16[3,N] y) { a = Cast<to=1>(x) t = Transpose(a) y = Cast<to=10>(t) }"
    becomes("Transpose", text, rtol=0)


@pytest.mark.parametrize(("axis", "expected"), [(1, "Cast ReduceMax"), (0, None)])
def test_a_maximum_of_flags_is_a_flag_unless_it_may_be_empty(axis, expected):
    body = f"a = Cast<to=6>(x) m = ReduceMax<axes=[{axis}]>(a) b = Cast<to=9>(m) y = Cast<to=6>(b)"
    becomes(expected, f"(bool[N,3] x) => (int32[?,?] y) {{ {body} }}", opset=13)


def test_indices_need_no_cast():
    becomes(
        "Gather OneHot",
        """(int32[N] x) => (float[N] y, float[N,3] z) <float[2] k = {0,1}, int64 depth = {3}> {
        a = Cast<to=7>(x) y = Gather(k, a) b = Cast<to=7>(x) z = OneHot(b, depth, k) }""",
        feeds=[{"x": np.array([0, -1, 1], np.int32)}],
        only=["simplify-casts"],
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t = Not(a) u = Not(t) y = And(u, b)", "And"),
        ("t = Less(i, j) y = Not(t)", "GreaterOrEqual"),
        ("t = Less(x, zero) y = Not(t)", None),
        ("t = Equal(x, zero) y = Not(t)", "Cast"),
        ("t = Xor(a, b) y = Not(t)", "Equal"),
        ("t = And(a, yes) u = Or(no, t) v = Equal(u, yes) y = Xor(v, yes)", "Not"),
        ("y = And(a, no)", None),
        ("t = Greater(x, zero) u = Equal(zero, x) y = Or(u, t)", "GreaterOrEqual"),
        ("t = Less(x, zero) u = Equal(x, half) y = Or(u, t)", None),
        ("t = Cast<to=7>(i) u = Cast<to=7>(j) y = Less(t, u)", "Less"),
        ("t = Cast<to=1>(i) y = Less(t, zero)", None),
        ("t = Cast<to=11>(i) y = Less(t, fraction)", None),
        ("t = Cast<to=1>(a) y = Greater(t, half)", "Identity"),
        ("t = Cast<to=1>(a) y = Equal(t, zero)", "Not"),
    ],
)
def test_truth(body, expected):
    constants = (
        "<bool yes = {1}, bool no = {0}, float zero = {0}, float half = {0.5}, double fraction = {0.5}>"
    )
    count = np.arange(len(AWKWARD), dtype=np.int32)
    feed = {"a": count % 2 == 0, "b": count % 4 < 2, "i": count - 4, "j": count % 3, "x": AWKWARD}
    inputs = "bool[12] a, bool[12] b, int32[12] i, int32[12] j, float[12] x"
    becomes(expected, f"({inputs}) => (bool[12] y) {constants} {{ {body} }}", feeds=[feed])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("n = Not(c) t = Where(n, x, row)", "Where"),
        ("t = Where(c, x, x)", ""),
        ("t = Where(c, row, row)", "Where"),
        ("t = Where(yes, x, row)", ""),
        ("t = Where(yes, row, x)", "Where"),
        ("m = Cast<to=1>(c) s = Sub(one, m) t = Mul(s, low)", "Where"),
        ("m = Cast<to=1>(c) s = Mul(m, low) t = Add(s, m)", "Cast Mul Add"),
    ],
)
def test_where(body, expected):
    constants = "<bool yes = {1}, float one = {1}, float low = {-3e38}>"
    text = f"(bool[2,3] c, float[2,3] x, float[3] row) => (float[2,3] y) {constants} {{ {body} y = Atan(t) }}"
    becomes(f"{expected} Atan", text, rtol=0)


def test_a_mask_keeps_the_rank_that_its_arithmetic_adds():
    body = "a = Cast<to=7>(c) b = Add(a, zero) y = Cast<to=9>(b)"
    becomes("And", f"(bool c) => (bool[1] y) <int64[1] zero = {{0}}> {{ {body} }}")
