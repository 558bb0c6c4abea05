"""Rules take in every operator with axes, along the axes that it leaves alone and no others."""

import pytest

from tests.support import check, make_feed, normal, parse

WORK = [
    "Softmax<axis={axis}>({x})",
    "Hardmax<axis={axis}>({x})",
    "CumSum({x}, axis)",
    "Gather<axis={axis}>({x}, picks)",
    "Pad({x}, pads, , axes)",
]


def constants(axis):
    return {"axis": axis, "axes": [axis], "picks": [1, 0, 0, 1], "pads": [1, -1]}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("axis", [1, 2])
def test_work_before_a_split(work, axis):
    first, second = (work.format(axis=axis, x=x) for x in "ab")
    body = f"a, b = Split<axis=1, num_outputs=2>(x) y = {first} z = {second}"
    result = check(
        parse(f"(float[N,8,4] x) => (float[N,4,4] y, float[N,4,4] z) {{ {body} }}", constants(axis))
    )
    assert ("work-before-split" in result.rules) == (axis == 2)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("axis", [1, 2])
def test_work_on_a_flattened_batch(work, axis):
    body = f"""f = Reshape(x, flat) p = Gemm(f, w, bias) a = Reshape(p, back)
        b = {work.format(axis=axis, x="a")} g = Reshape(b, flat) y = Gemm(g, w, bias)"""
    weights = {"w": normal(4, 4), "bias": normal(4), "flat": [-1, 4], "back": [-1, 4, 4]}
    model = parse(f"(float[N,4,4] x) => (float[?,4] y) {{ {body} }}", constants(axis) | weights)
    result = check(model, feeds=[make_feed(model, N=size) for size in (0, 3)])
    assert result.counts["Reshape"] == (1 if axis == 2 else 3)


@pytest.mark.parametrize(
    ("work", "folds"),
    [
        ("ReduceMean(a, last)", True),
        ("ReduceSum(a, last)", True),
        ("Gather<axis=2>(a, picks)", True),
        ("Gather<axis=1>(a, picks)", False),
    ],
)
def test_a_scale_for_each_channel_crosses(work, folds):
    text = f"(float[N,3,5] x) => (float[N,2,?] y) {{ a = Mul(x, k) b = {work} y = Conv(b, w) }}"
    weights = {"k": normal(3, 1), "w": normal(2, 3, 1), "last": [2], "picks": [2, 0, 0]}
    assert ("Mul" not in check(parse(text, weights)).ops) == folds
