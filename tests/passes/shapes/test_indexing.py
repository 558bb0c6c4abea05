import numpy as np
import pytest

from tests.passes.shapes.shape_cases import simplified
from tests.support import normal

RANGES = """s = Shape(x) n = Gather(s, i0) t = Gather(s, i1)
    rows = Range(i0, n, i1) columns = Range(i0, t, i1) down = Unsqueeze(rows, one)"""


def tuples(second):
    return f"""{RANGES} sum = Add(down, {second}) grid = Shape(sum)
        a = Expand(down, grid) b = Expand({second}, grid)
        ua = Unsqueeze(a, back) ub = Unsqueeze(b, back) at = Concat<axis=-1>(ua, ub)"""


@pytest.mark.parametrize(
    "pick",
    [
        f"{RANGES} g = Gather<axis=1>(x, columns)",
        f"{tuples('columns')} g = GatherND(x, at)",
        f"{RANGES} f = Reshape(x, back) m = Mul(down, t) i = Add(m, columns) g = Gather(f, i)",
    ],
)
def test_gathering_everything_in_order(pick):
    assert simplified(f"(float[N,T] x) => (float[?,?] y) {{ {pick} y = Neg(g) }}").ops == ["Neg"]


def test_rows_counted_on_another_tensor_become_a_slice():
    result = simplified(f"(float[N,T] x, float[M,4] z) => (float[?,?] y) {{ {RANGES} y = Gather(z, rows) }}")
    assert result.ops == ["Shape", "Slice"]


@pytest.mark.parametrize(("shape", "axis", "op"), [("M,2,K", 2, "Slice"), ("M,K,2", 1, "Gather")])
def test_layers_that_share_a_range_slice_their_last_axis(shape, axis, op):
    result = simplified(f"""(float[N,T] x, float[{shape}] z) => (float[?,?,?] y, int64[1] width) {{
        {RANGES} width = Unsqueeze(t, zero) a = Sin(z) b = Cos(z)
        first = Gather<axis={axis}>(a, columns) second = Gather<axis={axis}>(b, columns)
        y = Add(first, second) }}""")
    assert (
        result.ops[-1] == "Add" and result.ops.count(op) >= 2 and ("Range" in result.ops) == (op == "Gather")
    )


@pytest.mark.parametrize(
    "indices", ["i = Sub(columns, i1)", "i = Mul(columns, i0)", "l = Sub(t, i1) i = Sub(l, columns)"]
)
def test_indices_that_wrap_repeat_or_run_backwards_stay(indices):
    text = f"(float[N,T] x) => (float[?,?] y) {{ {RANGES} {indices} y = Gather<axis=1>(x, i) }}"
    assert "Slice" not in simplified(text).ops


def test_flat_indices_that_may_run_into_the_next_row_stay():
    result = simplified(f"""(float[N,T] x, float[M,2] z) => (float[?,?] y) {{
        {RANGES} f = Reshape(z, back) m = Mul(down, i2) i = Add(m, columns) y = Gather(f, i) }}""")
    assert "Slice" not in result.ops


@pytest.mark.parametrize(
    ("column", "ops"),
    [("zero", ["Slice", "Concat"]), ("one", ["Slice", "Slice", "Concat"]), ("three", ["Slice", "Concat"])],
)
def test_assigning_a_column(column, ops):
    result = simplified(f"""(float[N,4] x) => (float[?,?] y) {{
        {tuples(column)} u = ReduceMax(x, one) y = ScatterND(x, at, u) }}""")
    assert result.ops == ["ReduceMax", *ops]


def test_filling_the_last_column():
    result = simplified(f"""(float[N,4] x) => (float[?,?] y) {{
        {tuples("three")} u = ConstantOfShape<value = float[1] {{5}}>(grid) y = ScatterND(x, at, u) }}""")
    assert result.ops == ["Slice", "Pad"]


def test_a_scatter_that_adds_stays():
    result = simplified(f"""(float[N,4] x) => (float[?,?] y) {{
        {tuples("zero")} u = ReduceMax(x, one) y = ScatterND<reduction="add">(x, at, u) }}""")
    assert "ScatterND" in result.ops


@pytest.mark.parametrize(("order", "ops"), [([0, 1, 2], ["Neg"]), ([0, 2, 1], ["Gather", "Neg"])])
def test_constant_indices(order, ops):
    text = "(float[N,3] x) => (float[?,?] y) { g = Gather<axis=1>(x, i) y = Neg(g) }"
    assert simplified(text, {"i": np.array(order)}).ops == ops


@pytest.mark.parametrize(("compare", "folds"), [("GreaterOrEqual", True), ("Less", True), ("Greater", False)])
def test_comparing_positions_with_zero(compare, folds):
    text = f"(float[N,T] x) => (float[?,?] y) {{ {RANGES} c = {compare}(columns, i0) y = Where(c, x, k) }}"
    assert (simplified(text, {"k": normal(1)}).ops == ["Where"]) == folds
