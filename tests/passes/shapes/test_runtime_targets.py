"""Reshapes in a session with default options, whose optimizer guesses at their targets."""

import numpy as np
import pytest

from tests.support import check, check_plainly, normal, parse

NUMBERS = {"zero": np.int64([0]), "two": np.int64([2]), "three": np.int64([3]), "four": np.int64([4])}
MERGED = """(float[{},4,H,W] x) => (float[?,?,?] y) {{ s = Shape(x) n = Gather(s, zero)
    h = Gather(s, two) w = Gather(s, three) a = Mul(h, w)
    t = Concat<axis=0>(n, four, a) y = Reshape(x, t) }}"""


@pytest.mark.parametrize("opset", [7, 11, 18])
def test_an_empty_batch_still_runs(opset):
    feeds = [{"x": normal(size, 4, 3, 5)} for size in (2, 0)]
    assert check_plainly(parse(MERGED.format("N"), NUMBERS, opset=opset), feeds=feeds).rules[
        "select-lone-size"
    ]


def test_a_size_that_folds_leaves_no_lone_one():
    text = """(float[N,4,H,W] x) => (float[?,?,?] y) <int64 first = {0}> { s = Shape(x) b = Gather(s, first)
        n = Unsqueeze<axes=[0]>(b) c = Gather(s, one) h = Gather(s, two) w = Gather(s, three) a = Mul(h, w)
        t = Concat<axis=0>(n, c, a) y = Reshape(x, t) }"""
    model = parse(text, NUMBERS | {"one": np.int64([1])}, opset=11)
    result = check_plainly(model, feeds=[{"x": normal(0, 4, 3, 5)}], disable=["shorten-shapes"])
    assert result.rules["select-lone-size"]


def test_a_fixed_batch_needs_no_guard():
    assert check(parse(MERGED.format(2), NUMBERS)).ops == ["Reshape"]


def test_an_expand_to_nothing_is_not_dropped():
    text = """(float[1,T] x) => (float[?,?] y) { s = Shape(x) e = Sub(s, s) t = Add(e, sizes)
        r = Expand(x, t) y = Softmax(r) }"""
    result = check_plainly(parse(text, {"sizes": np.int64([0, 1])}), [{"x": normal(1, 3)}])
    assert result.ops == ["Slice", "Softmax"]
