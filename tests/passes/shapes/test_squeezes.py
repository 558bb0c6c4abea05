import pytest

from tests.support import assert_same, make_feed, parse, rewritten, run


def squeezed(channels, result, tail, single="a = Squeeze(r, one)"):
    text = f"""(float[N,{channels},H,W] x) => ({result} y) {{
        n = Shape<end=1>(x) h = Shape<start=2, end=3>(x) w = Shape<start=3>(x) area = Mul(h, w)
        target = Concat<axis=0>(n, rest, area) r = Reshape(x, target)
        c = Shape<start=1, end=2>(r) single = Equal(c, one)
        s = If(single) <then_branch = t () => (float[?,?] a) {{ {single} }},
                        else_branch = e () => (float[?,?,?] b) {{ b = Identity(r) }}>
        y = {tail}(s) }}"""
    return parse(text, {"rest": [-1], "one": [1]})


@pytest.mark.parametrize(
    ("channels", "result", "tail", "widths", "stays"),
    [
        (1, "float[?,?]", "Sigmoid", [1, 4], False),
        (3, "float[?,?,?]", "Sigmoid", [0, 1, 4], False),
        (1, "int64[?]", "Shape", [0, 4], True),  # An empty input takes the other branch, and may.
        ("C", "float[?,?]", "Sigmoid", [4], True),
    ],
)
def test_an_axis_from_minus_one_decides_the_branch(channels, result, tail, widths, stays):
    model = squeezed(channels, result, tail)
    done = rewritten(model)
    assert ("If" in done.ops) == stays
    for feed in [make_feed(model, N=2, C=1, H=3, W=width) for width in widths]:
        assert_same(run(model, feed), run(done.model, feed))


@pytest.mark.parametrize(
    ("result", "single"),
    [
        ("float[?,?,?]", "a = Squeeze(r, one)"),
        ("float", "a = Squeeze(r, one)"),
        ("float[?]", "q = Squeeze(r, one) a = Squeeze(q)"),  # Nothing shows whether this rank is right.
        ("float[?,?]", "a = ReduceSum<keepdims=0>(r, one)"),  # It would run on an empty axis too.
    ],
)
def test_a_wrong_declaration_or_another_branch_than_a_squeeze_decides_nothing(result, single):
    model = squeezed(1, result, "Sigmoid", single)
    done = rewritten(model).model
    for feed in [make_feed(model, N=2, H=3, W=width) for width in (0, 4)]:
        assert_same(run(model, feed), run(done, feed))
