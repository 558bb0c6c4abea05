import numpy as np
import pytest

from tests.support import check, normal, parse, rewritten

ONLY = {"only": ["fold-constants"]}
TABLE = "d = Sub(down, across) k = Abs(d)"  # 40,000 bytes.


def model_with(nodes, rows, **weights):
    """Return a model that reads the constant `k`, beside weights of 1,000 bytes a row."""
    text = f"""(float[1] x, float[1,{rows}] e) => (float[?,?] y, float[1,250] z) {{
        {nodes} y = Mul(x, k) z = MatMul(e, w) }}"""
    return parse(text, {"down": normal(100, 1), "across": normal(1, 100), "w": normal(rows, 250)} | weights)


def left(model, **options):
    return check(model, options={"fold-constants": options}, **ONLY).ops[:-2]


def test_a_small_result_folds_through_large_steps():
    assert left(model_with("d = Sub(down, across) a = Abs(d) k = ReduceMax(a, one)", 1, one=[1])) == []


@pytest.mark.parametrize(("rows", "ops"), [(1000, []), (100, ["Sub", "Abs"])])
def test_a_table_is_judged_against_the_model(rows, ops):
    assert left(model_with(TABLE, rows)) == ops


def test_a_table_of_one_node_folds_too():
    assert left(model_with("k = Sub(down, across)", 1000)) == []


def test_the_share_is_an_option():
    assert left(model_with(TABLE, 1000), max_table_share=0.0) == ["Sub", "Abs"]


def test_all_tables_together_keep_to_the_share():
    steps = " ".join(f"d{i} = Sub(down, a{i}) x{i + 1} = Add(x{i}, d{i})" for i in range(9))
    lines = {f"a{i}": normal(1, 100, seed=i) for i in range(9)}
    result = rewritten(model_with(f"x0 = Neg(x) {steps} k = Neg(x9)", 1000, **lines), **ONLY)
    assert result.counts["Sub"] == 6


def test_a_last_broadcast_stays():
    nodes = "d = Sub(down, across) a = Abs(d) k = Tile(a, twice)"
    assert left(model_with(nodes, 2000, twice=[2, 1])) == ["Tile"]
    assert left(model_with("e2 = Expand(down, s) k = Transpose(e2)", 2000, s=[100, 100])) == [
        "Expand",
        "Transpose",
    ]


@pytest.mark.parametrize(
    ("nodes", "dtype"),
    [
        ("t = Transpose(v) a = Neg(t) m = Mul(x, v) k = Add(a, m)", "f4"),
        ("c = Cast<to=1>(v) k = Neg(c)", "f2"),
    ],
)
def test_weights_are_neither_copied_nor_widened(nodes, dtype):
    assert rewritten(model_with(nodes, 2000, v=normal(100, 100, dtype=dtype)), **ONLY).rules == {}


def test_a_bomb_with_a_small_result_is_not_computed():
    nodes = "t = Expand(down, s) a = Abs(t) m = ReduceMax<keepdims=0>(a) k = Add(m, down)"
    assert rewritten(model_with(nodes, 1, s=np.array([10**5, 100, 100])), **ONLY).rules == {}


def test_float16_arithmetic_is_rounded_once_at_its_end():
    text = """(float16[1,100] x) => (float16[1,100] y) {
        m = Mul(column, row) square = Mul(m, m) top = ReduceMax(square, axis) root = Sqrt(top)
        y = Add(x, root) }"""
    weights = {"column": np.full((100, 1), 20, np.float16), "row": np.float16([range(100)]), "axis": [0]}
    result = check(parse(text, weights))
    assert result.ops == ["Add"]
    assert result.weight("root").tolist() == [list(range(0, 2000, 20))]  # Most squares overflow float16.
