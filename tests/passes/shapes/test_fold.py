import numpy as np
import pytest

from tests.passes.shapes.shape_cases import END, operand, simplified
from tests.support import normal

X = "(float[N,T,4] x) => (float[?,?,?] y)"


def test_a_fixed_dim_becomes_a_constant():
    result = simplified(f"{X} {{ s = Shape(x) d = Gather(s, i2) f = Cast<to=1>(d) y = Div(x, f) }}")
    assert result.ops == ["Div"]


def test_a_dynamic_dim_stays():
    result = simplified(f"{X} {{ s = Shape(x) d = Gather(s, i1) f = Cast<to=1>(d) y = Mul(x, f) }}")
    assert result.ops == ["Shape", "Gather", "Cast", "Mul"]


@pytest.mark.parametrize("allowzero", [0, 1])
def test_copied_dims_become_zeros(allowzero):
    result = simplified(f"""(float[N,T,4] x) => (float[?,?,?,?] y) {{
        s = Shape<end=2>(x) t = Concat<axis=0>(s, two, two) y = Reshape<allowzero={allowzero}>(x, t) }}""")
    assert (result.ops, operand(result, 1)) == (["Reshape"], [0, 0, 2, 2])


def test_an_empty_batch_that_onnxruntime_accepts_keeps_working():
    result = simplified("""(float[N,T,4] x) => (float[?,?,?,?] y) {
        s = Shape<end=2>(x) t = Concat<axis=0>(s, back, two) y = Reshape<allowzero=1>(x, t) }""")
    assert operand(result, 1) == [0, 0, 2, 2]


def test_merged_dims_become_minus_one():
    result = simplified("""(float[N,T,4] x) => (float[?,?] y) {
        s = Shape<end=2>(x) p = ReduceProd(s) t = Concat<axis=0>(p, four)
        y = Reshape<allowzero=1>(x, t) }""")
    assert (result.ops, operand(result, 1)) == (["Reshape"], [-1, 4])


def test_no_minus_one_beside_a_dim_that_may_be_zero():
    result = simplified("""(float[N,T,4] x) => (float[?,?] y) { n = Shape<end=1>(x)
        t = Shape<start=1, end=2>(x)
        w = Mul(t, four) s = Concat<axis=0>(n, w) y = Reshape<allowzero=1>(x, s) }""")
    assert "Shape" in result.ops


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) r = Reshape(x, s)",
        "s = Shape(x) r = Expand(x, s)",
        "r = Slice(x, zero, end, one)",
        "t = Shape<start=1, end=2>(x) u = Add(t, one) r = Slice(x, zero, u, one)",
        "s = Shape(x) z = Sub(s, s) p = Concat<axis=0>(z, z) r = Pad(x, p)",
        "t = Concat<axis=0>(one, one, one) r = Tile(x, t)",
        's = Shape(x) r = Resize<mode="nearest">(x, "", "", s)',
    ],
)
def test_what_changes_nothing_goes(body):
    assert simplified(f"{X} {{ {body} y = Neg(r) }}").ops == ["Neg"]


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("y = Slice(x, zero, four, one)", "Slice"),
        ("y = Slice(x, back, front, one, back)", "Slice"),
        ("p = Concat<axis=0>(zero, zero, one, zero, zero, back) y = Pad(x, p)", "Pad"),
        ('y = Resize<mode="linear">(x, "", nearly)', "Resize"),
    ],
)
def test_what_only_keeps_the_shape_stays(body, op):
    weights = {"nearly": np.float32([1, 1, 1.2])} if op == "Resize" else None
    assert simplified(f"{X} {{ {body} }}", weights).ops == [op]


@pytest.mark.parametrize(("gap", "bound"), [("zero", END), ("one", -1), ("two", -2), ("three", None)])
def test_a_slice_counts_from_the_end(gap, bound):
    result = simplified(f"{X} {{ t = Shape<start=1, end=2>(x) e = Sub(t, {gap}) y = Slice(x, one, e, one) }}")
    assert result.ops == ["Shape", "Sub", "Slice"] if bound is None else operand(result, 2) == [bound]


def test_an_end_beyond_an_axis_that_was_cropped():
    result = simplified(f"""{X} {{ p = Concat<axis=0>(zero, back, zero, zero, back, zero) c = Pad(x, p)
        t = Shape<start=1, end=2>(x) e = Sub(t, one) y = Slice(c, one, e, one) }}""")
    assert operand(result, 2) == [END]


def test_an_expand_needs_only_the_new_sizes():
    result = simplified("""(float[N,1,4] x) => (float[?,?,?] y) {
        n = Shape<end=1>(x) s = Concat<axis=0>(n, three, four) y = Expand(x, s) }""")
    assert (result.ops, operand(result, 1)) == (["Expand"], [1, 3, 1])


@pytest.mark.parametrize(
    ("test", "ops"),
    [
        ("r = Size(s) c = Greater(r, i2)", ["Sin"]),
        ("t = Gather(s, i1) c = Less(t, i0)", ["Cos"]),
        ("t = Gather(s, i1) c = Greater(t, i0)", ["Shape", "Gather", "Greater", "If", "Sin", "Cos"]),
    ],
)
def test_an_if_on_what_is_known(test, ops):
    result = simplified(f"""{X} {{ s = Shape(x) {test}
        y = If(c) <then_branch = a () => (float[?,?,?] p) {{ p = Sin(x) }},
                   else_branch = b () => (float[?,?,?] q) {{ q = Cos(x) }}> }}""")
    assert result.ops == ops


@pytest.mark.parametrize(("reader", "inlined"), [("Gemm(r, w)", True), ("MatMul(r, w)", False)])
def test_a_guarded_squeeze_whose_reader_needs_it(reader, inlined):
    result = simplified(
        f"""(float[N,T,4] x) => (float[?,?] y) {{ t = Shape<start=1, end=2>(x) c = Equal(t, one)
        r = If(c) <then_branch = a () => (float[] p) {{ p = Squeeze(x, one) }},
                   else_branch = b () => (float[] q) {{ q = Identity(x) }}>
        m = {reader} y = Flatten(m) }}""",
        {"w": normal(4, 2)},
    )
    assert ("If" not in result.ops) == inlined


def test_a_branch_that_folding_would_make_unloadable_goes():
    result = simplified("""(float[N,T] x) => (float[?,?] y) { t = Shape<start=1>(x) c = Less(t, four)
        y = If(c) <then_branch = a () => (float[?,?] p) { p = Neg(x) },
                   else_branch = b () => (float[?,?] q) {
                       z = Sub(t, t) s = Concat<axis=0>(one, one, z) r = Reshape(x, s) q = Flatten(r) }> }""")
    assert result.ops == ["Neg"]


def test_trusted_names_allow_more():
    text = "(float[N,4] x, float[N,4] z) => (float[?,?] y) { s = Shape(z) e = Expand(x, s) y = Neg(e) }"
    assert "Expand" in simplified(text).ops
    assert simplified(text, trust_dim_names=True).ops == ["Neg"]
