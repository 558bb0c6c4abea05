import numpy as np
import pytest

from tests.passes.fuse.broadcasting import converted
from tests.support import check, make_feed, normal, parse

LISTS = {
    "zero": [0], "one": [1], "two": [2], "four": [4], "end": [99], "last": [-1], "heads": [0, 0, 2, 4],
    "swap": [2, 3, 0, 1], "same": [0, 0, 0, 4], "rows": [0, 0, 4], "pair": [1, 1, 1, 2],
}  # fmt: skip
WEIGHTS = {name: np.array(value) for name, value in LISTS.items()}
WEIGHTS |= {"signs": np.float32([-1, -1, 1, 1]), "table": np.tile(normal(3, 2), 2), "uneven": normal(3, 4)}
HEADS = "r = Reshape(p, heads) x = Transpose<perm=[0,2,1,3]>(r) "
TABLES = "c = Cos(f) s = Sin(f) cos = Unsqueeze(c, one) sin = Unsqueeze(s, one) "
DOUBLED = "f = Concat<axis=-1>(angles, angles) " + TABLES
HALVES = "a = Slice(x, zero, two, last) b = Slice(x, two, end, last) "
NEIGHBOURS = "a = Slice(x, zero, end, last, two) b = Slice(x, one, end, last, two) "
TURNED = "n = Neg(b) t = Concat<axis=-1>(n, a) "
SUM = "u = Mul(x, cos) v = Mul(sin, t) y = Add(v, u)"
PAIRS = "f = Identity(angles) " + TABLES
PRODUCTS = (
    "ac = Mul(a, cos) bs = Mul(b, sin) bc = Mul(cos, b) as = Mul(a, sin) re = Sub(ac, bs) im = Add(as, bc) "
)


def stacked(first, second, result):
    return f"""u1 = Unsqueeze({first}, four) u2 = Unsqueeze({second}, four) k = Concat<axis=-1>(u1, u2)
        {result} = Reshape(k, same) """


def fused(body, angles="1,3,2"):
    text = f"(float[B,3,8] p, float[{angles}] angles) => (float[?,2,3,4] y) {{ {HEADS} {body} }}"
    model = parse(text, WEIGHTS, opset=23)
    feeds = [make_feed(model, B=size) for size in (0, 1, 3)]
    return check(model, feeds=feeds, only=["remove-no-ops", "fold-constants", "fuse-attention"]).counts


@pytest.mark.parametrize(
    "body",
    [
        DOUBLED + HALVES + TURNED + SUM,
        DOUBLED + "a, b = Split<axis=3, num_outputs=2>(x) " + TURNED + SUM,
        DOUBLED + "t = Gather<axis=3>(x, swap) m = Mul(sin, signs) " + SUM.replace("sin", "m"),
        "cos = Cos(table) sin = Sin(table) " + HALVES + TURNED + SUM,
        "g = Unsqueeze(angles, last) e = Expand(g, pair) f = Reshape(e, rows) "
        + (TABLES + NEIGHBOURS + "n = Neg(b) " + stacked("n", "a", "t") + SUM),
        PAIRS + HALVES + PRODUCTS + "y = Concat<axis=-1>(re, im)",
        PAIRS + NEIGHBOURS + PRODUCTS + stacked("re", "im", "y"),
    ],
)
def test_spellings(body):
    counts = fused(body)
    assert (counts["RotaryEmbedding"], counts["Add"]) == (1, 0)


@pytest.mark.parametrize(
    ("body", "angles"),
    [
        ("f = Identity(angles) " + TABLES + HALVES + TURNED + SUM, "1,3,4"),
        ("cos = Cos(uneven) sin = Sin(table) " + HALVES + TURNED + SUM, "1"),
        (DOUBLED + HALVES + "t = Concat<axis=-1>(b, a) " + SUM, "1,3,2"),
        (DOUBLED + HALVES + "n = Neg(a) t = Concat<axis=-1>(n, b) " + SUM, "1,3,2"),
        (DOUBLED + NEIGHBOURS + TURNED + SUM, "1,3,2"),
        (PAIRS + NEIGHBOURS + PRODUCTS + "y = Concat<axis=-1>(re, im)", "1,3,2"),
    ],
)
def test_near_misses_stay(body, angles):
    assert "RotaryEmbedding" not in fused(body, angles)


@pytest.mark.parametrize(("rest", "fuses"), [("four, end", True), ("zero, two", False)])
def test_columns_that_are_not_rotated_join_the_operator(rest, fuses):
    body = DOUBLED + HALVES + TURNED + SUM.replace("y =", "r =")
    model = parse(
        f"""(float[B,2,3,6] p, float[1,3,2] angles) => (float[B,2,3,6] y) {{ x = Slice(p, zero, four, last)
        {body} k = Slice(p, {rest}, last) y = Concat<axis=3>(r, k) }}""",
        WEIGHTS,
        opset=23,
    )
    assert (check(model, only=["remove-no-ops", "fuse-attention"]).ops[-1] == "RotaryEmbedding") == fuses


@pytest.mark.parametrize("heads", [HEADS, "x = Reshape(p, heads) "], ids=["heads first", "heads last"])
def test_rows_of_x_and_of_the_tables_may_each_broadcast(heads):
    tables = DOUBLED if heads is HEADS else DOUBLED.replace("one", "two")
    body = heads + tables + HALVES + TURNED + SUM
    text = f"(float[B,S,8] p, float[B,S,2] angles) => (float[?,?,?,4] y) {{ {body} }}"
    model = parse(text, WEIGHTS, opset=23)
    rows = [(2, 3), (1, 3), (2, 1), (1, 1)]
    pairs = [(own, other) for own in rows for other in rows] + [((0, 3), (1, 3)), ((2, 0), (2, 0))]
    feeds = [{"p": normal(*own, 8), "angles": normal(*other, 2)} for own, other in pairs]
    assert "RotaryEmbedding" in converted(model, feeds).ops
