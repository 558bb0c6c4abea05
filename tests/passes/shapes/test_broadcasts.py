import numpy as np
import pytest

from tests.passes.shapes.shape_cases import simplified
from tests.support import normal

X = "(float[N,T] x, float[M,1] z) => (float[?,?] y)"
ONES = "ConstantOfShape<value = float[1] {1}>"


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("e = Expand(z, s) y = Sub(x, e)", ["Sub"]),
        ("e = ConstantOfShape(s) a = Add(e, x) y = Neg(a)", ["Add", "Neg"]),
        (f"e = {ONES}(s) y = Sub(e, x)", ["Sub"]),
        (f"e = {ONES}(s) n = Neg(e) y = Max(n, x)", ["Max"]),
        (f"e = {ONES}(s) t = Slice(e, zero, one, one) y = Pow(x, t)", ["Pow"]),
        (f"e = {ONES}(s) y = Mul(z, e)", ["Shape", "Expand"]),
    ],
)
def test_the_reader_broadcasts(body, ops):
    assert simplified(f"{X} {{ s = Shape(x) {body} }}").ops == ops


def test_an_expand_that_decides_the_shape_comes_last():
    result = simplified(f"{X} {{ s = Shape(x) e = Expand(z, s) a = Exp(e) y = Add(a, z) }}")
    assert result.ops == ["Shape", "Exp", "Add", "Expand"]


def test_zeros_of_another_shape_still_enlarge():
    assert "Shape" in simplified(f"{X} {{ s = Shape(x) e = ConstantOfShape(s) y = Add(z, e) }}").ops


def test_an_integer_division_stays_behind_its_expand():
    result = simplified("""(float[N,T] x, int64[1] a) => (int64[?,?] y) {
        s = Shape(x) e = Expand(a, s) y = Div(e, two) }""")
    assert result.ops == ["Shape", "Expand", "Div"]


@pytest.mark.parametrize(("shape", "dropped"), [((1, 4, 2), True), ((1, 1, 2), False)])
def test_matmul_broadcasts_batches_only(shape, dropped):
    result = simplified(
        """(float[N,T,4] x) => (float[?,?,?] y) {
        n = Shape<end=1>(x) s = Concat<axis=0>(n, four, two) e = Expand(w, s) y = MatMul(x, e) }""",
        {"w": np.ones(shape, np.float32)},
    )
    assert (result.ops == ["MatMul"]) == dropped


@pytest.mark.parametrize(("repeats", "dropped"), [((1, 4), True), ((2, 4), False)])
def test_a_tile_of_single_elements_is_a_broadcast(repeats, dropped):
    text = f"(float[{2 * repeats[0]},4] x, float[2,1] z) => (float[?,?] y) {{ t = Tile(z, r) y = Add(x, t) }}"
    assert (simplified(text, {"r": np.array(repeats)}).ops == ["Add"]) == dropped


def test_token_types_that_are_all_zero():
    result = simplified(
        """(float[N,T,4] x) => (float[?,?,?] y) { s = Shape<end=2>(x) t = Shape<start=1, end=2>(x)
        p = Slice(types, zero, t, one) e = Expand(p, s) g = Gather(table, e) y = Add(x, g) }""",
        {"types": np.zeros((1, 16), np.int64), "table": normal(2, 4)},
    )
    assert result.ops == ["Add"]


def test_an_expand_that_adds_an_axis():
    result = simplified("""(float[N] x) => (float[?,?] y) {
        n = Shape(x) s = Concat<axis=0>(one, n) y = Expand(x, s) }""")
    assert result.ops == ["Unsqueeze"]
