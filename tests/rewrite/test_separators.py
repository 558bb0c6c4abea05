"""Neighbours that a session with default options would fuse wrongly."""

import numpy as np
import pytest

import onnxfold
from tests.support import (
    assert_same,
    check,
    check_plainly,
    normal,
    operators,
    parse,
    plain_session,
    rewritten,
    run,
)

APART = "s = Shape(a) k = Abs(s) r = Reshape<allowzero=1>(a, k)"
GATHER = """(float[N,2] x, float[M] u) => (float[?,2] y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64 back = {{-1}}> {{
    n = Size(u) {} y = Gather(x, r) }}"""
POOL = "(float[N,1,4,4] x) => (float[?,?,?,?] y) {{ {} y = MaxPool<kernel_shape=[2,2]>(r) }}"
PADS = {"pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1])}


@pytest.mark.parametrize(
    "indices",
    ["a = Range(back, n, one)", "m = Neg(n) a = Range(m, zero, one)", "a = Range(n, back, back)"],
)
def test_a_range_with_a_negative_bound_is_no_slice(indices):
    check_plainly(parse(GATHER.format(f"{indices} {APART}")), [{"x": normal(5, 2), "u": normal(3)}])


@pytest.mark.parametrize("indices", [f"a = Range(n, zero, back) {APART}", "r = Range(back, n, one)"])
def test_a_range_that_is_safe_or_was_a_neighbour_stays_one(indices):
    result = check(parse(GATHER.format(indices)), feeds=[{"x": normal(5, 2), "u": normal(3)}])
    assert result.ops[-2:] == ["Range", "Gather"]


@pytest.mark.parametrize(
    "padding",
    [
        f"a = Pad(x, pads) {APART}",
        "s = Shape(x) z = Sub(s, s) e = Concat<axis=0>(z, z) p = Add(e, pads) r = Pad(x, p)",
    ],
)
def test_zeros_around_a_max_pool_still_win(padding):
    result = check_plainly(parse(POOL.format(padding), PADS), [{"x": normal(2, 1, 4, 4) - 3}])
    assert result.ops == ["Pad", "Reshape", "MaxPool"]


def test_a_pad_that_was_a_neighbour_stays_one():
    assert check(parse(POOL.format("r = Pad(x, pads)"), PADS)).ops == ["Pad", "MaxPool"]


@pytest.mark.parametrize("move", ["m = Transpose(d)", "t = Transpose(d) m = Slice(t, first, last)"])
def test_no_body_reads_a_dequantized_value_that_was_moved(move):
    """The source passes it into the Loop. As an outer value, it would end the process that loads it."""
    source = parse(f"""(float[3,3] x, int64 n) => (float[3,3] y)
        <float s = {{0.1}}, uint8 z = {{128}}, int64[1] first = {{0}}, int64[1] last = {{1}}> {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {move}
        y, unused = Loop(n, "", x, m) <body = b (int64 i, bool go, float[3,3] a, float[?,3] steady)
            => (bool more, float[3,3] next, float[?,3] same) {{
            more = Identity(go) next = Mul(a, steady) same = Identity(steady) }}> }}""")
    feeds = [{"x": normal(3, 3), "n": np.array(2)}]
    assert "Sum" in check(source, feeds=feeds).ops
    check_plainly(source, feeds)


def test_a_second_run_names_a_separator_alike():
    first = onnxfold.optimize(parse(GATHER.format(f"a = Range(back, n, one) {APART}")), verify=False).model
    assert onnxfold.optimize(first, verify=False).model == first


@pytest.mark.parametrize("centring", ["c = Identity(r)", "m = ReduceMean(r, last) c = Sub(r, m)"])
def test_a_normalized_vector_is_not_taken_for_its_scale_or_bias(centring):
    """The source hides the rank, and the ArgMax keeps the normalization spelt out."""
    text = f"""(float[3] x) => (float[?] y, int64[?] top)
        <int64[1] last = {{-1}}, float two = {{2}}, float eps = {{0.05}}> {{
        parts = SplitToSequence(x, three) r = SequenceAt(parts, first) {centring}
        p = Pow(c, two) v = ReduceMean(p, last) e = Add(v, eps) s = Sqrt(e) d = Div(c, s)
        g = Mul(scale, d) y = Add(bias, g) top = ArgMax(y) }}"""
    weights = {"scale": normal(3), "bias": normal(3, seed=1), "three": np.array([3]), "first": np.array(0)}
    check_plainly(parse(text, weights), [{"x": normal(3, seed=2)}])


GRIDS = {
    "step": np.float32(0.125),
    "zero": np.uint8(128),
    "steps": np.float32([0.125, 0.25, 0.5, 0.0625]),
    "zeros": np.full(4, 128, np.uint8),
    "k": np.arange(120, 136, dtype=np.uint8).reshape(4, 4),
}
ONE_STEP, STEPS = "step, zero", "steps, zeros"


def requantized(source, result, grid):
    return f"{result}_q = QuantizeLinear({source}, {grid}) {result} = DequantizeLinear({result}_q, {grid})"


@pytest.mark.parametrize(
    ("grid", "axis", "is_apart"), [(ONE_STEP, 0, True), (STEPS, 1, True), (ONE_STEP, 1, False)]
)
def test_a_new_product_has_several_scales_for_its_columns_alone(grid, axis, is_apart):
    text = f"""(float[4,4] x) => (float[4,4] y) {{
        {requantized("x", "d", grid)} w = DequantizeLinear<axis={axis}>(k, steps, zeros)
        y = Einsum<equation="bk,kn->bn">(d, w) }}"""
    ops = check_plainly(parse(text, GRIDS), [{"x": normal(4, 4)}]).ops
    assert "MatMul" in ops
    assert ("Reshape" in ops) == is_apart


@pytest.mark.parametrize(("before", "after"), [(ONE_STEP, STEPS), (STEPS, ONE_STEP)])
def test_a_new_where_is_not_fused_with_several_scales(before, after):
    text = f"""(float[N,4] x) => (float[?,?] y) <float nought = {{0}}, float one = {{1}}> {{
        {requantized("x", "d", before)} m = Less(x, nought) n = NonZero(m) at = Transpose(n)
        count = Shape<end=1>(at) ones = Expand(one, count) r = ScatterND(d, at, ones)
        {requantized("r", "y", after)} }}"""
    assert "Where" in check_plainly(parse(text, GRIDS), [{"x": normal(3, 4)}]).ops


INT8 = {
    "step": np.float32(0.125), "zero": np.int8(3), "unsigned": np.uint8(3), "w": normal(4, 4), "b": normal(4),
    "first": np.array([0]), "one": np.array([1]),
}  # fmt: skip


def after_int8(nodes, opset, zero="zero", batch=2):
    text = (
        f"(float[{batch},4,4] x) => (float[?,?,?] y) {{ {requantized('x', 'd', f'step, {zero}')} {nodes} }}"
    )
    return parse(text, {name: array for name, array in INT8.items() if name in text}, opset=opset)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Transpose(d)",
        "t = Slice(d, first, one) y = Relu(t)",
        "t = MaxPool<kernel_shape=[2]>(d) y = Transpose(t)",
        "m = MatMul(d, w) y = Add(m, b)",
        "t = Transpose<perm=[0,2,1]>(d) m = MatMul(t, w) y = Add(m, b)",
    ],
)
def test_moved_int8_loads_at_opset_21(nodes):
    model, feed = after_int8(nodes, 19), {"x": normal(2, 4, 4)}
    result = check(model, feeds=[feed], opset=21).model
    assert [output.name for output in result.graph.output] == ["y"]
    assert_same(run(model, feed), plain_session(result).run(None, feed))


def test_a_new_move_of_int8_loads():
    model = after_int8('y = Einsum<equation="abc->cba">(d)', 21)
    result = check_plainly(model, [{"x": normal(2, 4, 4)}])
    assert result.ops[2:] == ["Transpose", "QuantizeLinear", "DequantizeLinear"]


@pytest.mark.parametrize(
    ("model", "opset"),
    [
        (after_int8("y = Transpose(d)", 18), 20),
        (after_int8("y = Transpose(d)", 19, zero="unsigned"), 21),
        (after_int8("y = Transpose(d)", 21), 21),
        (after_int8(f"t = Transpose(d) {requantized('t', 'y', ONE_STEP)}", 19), 21),
        (after_int8("t = Transpose(d) a = Relu(t) y = Mul(a, t)", 19), 21),
        (after_int8("m = MatMul(d, w) y = Add(m, b)", 19, batch="N"), 21),
    ],
)
def test_other_quantized_moves_stay(model, opset):
    assert rewritten(model, opset=opset).ops == operators(model)


def test_a_residual_after_int8_stays_an_add():
    model = after_int8("m = MatMul(d, w) y = Add(m, x)", 19)
    assert check_plainly(model, [{"x": normal(2, 4, 4)}], opset=21).ops == operators(model)
