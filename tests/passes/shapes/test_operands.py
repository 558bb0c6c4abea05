import numpy as np
import pytest

from tests.support import ORT_ONLY, check, check_plainly, make_feed, normal, parse


def resized(shape, area, attributes, opset=18):
    rank = ",".join("?" * len(shape.split(",")))
    text = f"""(float[{shape}] x) => (float[{rank}] y) {{
        s = Shape(x) lead = Slice(s, zero, two) rest = Slice(s, two, four) {area}
        sizes = Concat<axis=0>(lead, area) y = Resize<{attributes}>(x, none, none, sizes) }}"""
    numbers = {"zero": [0], "two": [2], "four": [4], "none": np.float32([])}
    model = parse(text, numbers, opset=opset)
    return check(model, feeds=[make_feed(model, 0), make_feed(model, 1), make_feed(model, N=0)]).ops


def fixed(*sizes):
    return f"area = Constant<value = int64[{len(sizes)}] {{{str(sizes)[1:-1]}}}>()"


@pytest.mark.parametrize("opset", [11, 13, 19])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("shape", "area"), [("N,2,4,6", fixed(8, 3)), ("N,2,H,W", "area = Mul(rest, two)")])
def test_fixed_ratios_become_scales(shape, area, mode, opset):
    assert resized(shape, area, f'mode="{mode}"', opset) == ["Resize"]


def test_a_ratio_that_rounds_serves_where_no_neighbour_is_picked():
    corners = 'mode="linear", coordinate_transformation_mode="align_corners"'
    assert resized("N,1,9,17", fixed(65, 33), corners) == ["Resize"]
    assert "Shape" in resized("N,1,3,3", fixed(7, 7), 'mode="nearest"')


@pytest.mark.parametrize(("shape", "area"), [("N,2,H,W", fixed(8, 8)), ("N,2,T", "area = Mul(rest, two)")])
def test_open_ratios_and_long_signals_stay(shape, area):
    assert "Shape" in resized(shape, area, 'mode="nearest"')


@pytest.mark.parametrize(("axes", "factors"), [([-1, 2], [3, 2]), ([0, 1, 3, 2], [1, 1, 3, 2])])
def test_scales_follow_the_order_of_the_axes(axes, factors):
    text = f"""(float[N,16,H,W] x) => (float[?,?,?,?] y) {{
        c = Conv(x, w) s = Shape(c) had = Gather(s, axes) sizes = Mul(had, factors)
        y = Resize<mode="linear", axes={axes}>(c, "", "", sizes) }}"""
    model = parse(text, {"w": normal(16, 16, 1, 1), "axes": axes, "factors": factors})
    assert check_plainly(model, [make_feed(model)]).ops == ["Conv", "Resize"]


def recurrent(op, gates, state):
    states = "h, h" if op == "LSTM" else "h"
    text = f"""(float[T,N,4] x) => (float[?,?,?,?] y, float[?,?,?] last) {{
        n = Shape<start=1, end=2>(x) s = Concat<axis=0>(one, n, three) {state}
        y, last = {op}<hidden_size=3>(x, w, r, "", "", {states}) }}"""
    weights = {"w": normal(1, 3 * gates, 4), "r": normal(1, 3 * gates, 3), "one": [1], "three": [3]}
    return check(
        parse(text, weights | {"zeros": np.zeros((1, 1, 3), np.float32), "k": normal(3)}), target=ORT_ONLY
    ).ops


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("state", ["h = ConstantOfShape(s)", "h = Expand(zeros, s)"])
def test_zero_states_go(op, gates, state):
    assert recurrent(op, gates, state) == [op]


@pytest.mark.parametrize("state", ["h = ConstantOfShape<value=float[1] {1}>(s)", "h = Expand(k, s)"])
def test_other_states_stay(state):
    assert "Shape" in recurrent("GRU", 3, state)


def test_a_width_that_is_computed_again_needs_no_target():
    text = """(float[N,3,4,W] x) => (float[?,?,?] y) {
        c = Conv(x, w) n = Shape<end=1>(x) width = Shape<start=3>(x) less = Sub(width, two)
        target = Concat<axis=0>(n, two, less) y = Reshape<allowzero=1>(c, target) }"""
    model = parse(text, {"w": normal(2, 3, 4, 3), "two": [2]})
    assert check(model, feeds=[make_feed(model, N=n, W=5) for n in (0, 2)]).ops == ["Conv", "Squeeze"]
