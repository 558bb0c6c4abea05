import numpy as np
import pytest

from tests.passes.shapes.shape_cases import simplified
from tests.support import normal, parse, rewritten, run

LISTED = "n = NonZero(m) at = Transpose<perm=[1,0]>(n) count = Shape<end=1>(at)"
NUMBERS = {"nought": np.float32(0), "half": np.float32(0.5), "row": normal(3)}


def masked(updates, mask="m = Less(x, nought)", scatter="ScatterND"):
    text = f"""(float[N,3] x, float[M,3] z) => (float[?,?] y) {{
        {mask} {LISTED} {updates} y = {scatter}(x, at, u) }}"""
    return simplified(text, NUMBERS).ops


@pytest.mark.parametrize(
    ("updates", "ops"),
    [
        ("u = Expand(half, count)", []),
        ("u = ConstantOfShape(count)", []),
        ("g = GatherND(x, at) e = Exp(g) u = Add(e, half)", ["Exp", "Add"]),
        ("top = ReduceMax<keepdims=0>(z) u = Expand(top, count)", ["ReduceMax"]),
    ],
)
def test_masked_assignment_becomes_where(updates, ops):
    assert sorted(masked(updates)) == sorted(["Less", "Where", *ops])


def test_a_mask_of_rows_that_is_not_boolean():
    ops = masked("g = GatherND(x, at) u = Mul(g, row)", "c = Gather<axis=1>(x, i0) m = Relu(c)")
    assert ops[-1] == "Where"


@pytest.mark.parametrize(
    "case",
    [
        {"updates": "g = GatherND(x, at) u = CumSum(g, i0)"},
        {"updates": "u = GatherND(z, at)"},
        {"updates": "u = Expand(half, count)", "mask": "m = Less(z, nought)"},
        {"updates": "u = Expand(half, count)", "scatter": 'ScatterND<reduction="add">'},
    ],
)
def test_values_by_place_other_shapes_and_sums_stay(case):
    assert "NonZero" in masked(**case)


def test_integers_outside_the_mask_are_not_divided_by():
    text = f"""(int64[N] m) => (int64[N] y) {{
        {LISTED} g = GatherND(m, at) u = Div(k, g) y = ScatterND(m, at, u) }}"""
    assert "NonZero" in rewritten(parse(text, {"k": 7})).ops


def test_words_outside_the_mask_are_not_parsed():
    text = f"""(float[3] x, bool[3] m, string[3] words) => (float[3] y) {{
        {LISTED} g = GatherND(words, at) u = Cast<to=1>(g) y = ScatterND(x, at, u) }}"""
    feed = {"x": np.float32([7, 8, 9]), "m": np.bool_([1, 0, 1]), "words": np.array(["1", "no", "2"], object)}
    assert run(rewritten(parse(text)).model, feed)[0].tolist() == [1, 8, 2]


@pytest.mark.parametrize(("fill", "opset", "gone"), [(1, 11, True), (0, 11, False), (1, 9, False)])
def test_counting_by_nonzero(fill, opset, gone):
    text = f"""(float[T] x) => (int64[?,?] y) {{
        s = Shape(x) ones = ConstantOfShape<value=int64[1] {{{fill}}}>(s) y = NonZero(ones) }}"""
    assert ("NonZero" not in simplified(text, opset=opset).ops) == gone


def test_rows_counted_by_nonzero_become_a_slice_before_range_exists():
    text = """(float[T] x) => (float[?,?] y) {
        s = Shape(x) ones = ConstantOfShape<value=int64[1] {1}>(s) n = NonZero(ones)
        at = Squeeze<axes=[0]>(n) y = Gather(table, at) }"""
    assert simplified(text, {"table": normal(16, 2)}, opset=10).ops == ["Shape", "Slice"]
