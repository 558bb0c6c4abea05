"""Near misses that once gave a wrong, unloadable or larger model."""

import numpy as np
import pytest

from tests.passes.layout.helpers import is_left_alone, model_of, ops_after, optimized
from tests.support import make_feed

LAYERS = "a = MatMul(x, W[4,4]) b = Add(a, W[4]) c = MatMul(b, W[4,4]) d = Add(c, W[4])"


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("a = Transpose<perm=[0,2,1]>(x) b = ReduceSum(a, {1}) y = Transpose<perm=[0,2,1]>(b)", "?,?,?"),
        ("a = Transpose<perm=[0,2,1]>(x) y = ReduceSum<keepdims=0>(a, {1})", "?,?"),
        ("a = ReduceSum(x, {-1}) y = Reshape(a, {-1,3})", "?,?"),
        (LAYERS + " e = ReduceSum(d, {2}) f = MatMul(e, W[1,5]) y = Add(f, W[5])", "?,?,?"),
    ],
)
def test_a_moved_reduction_keeps_its_shape_on_an_empty_batch(body, result):
    text = f"(float[N,3,4] x) => (float[{result}] y) {{ {body} }}"
    model = model_of(text)
    assert optimized(text, feeds=[make_feed(model, N=0), make_feed(model, N=2)]).rules


def test_a_constant_under_prelu_keeps_its_rank():
    assert is_left_alone("""(float[1,3,4] x) => (float[1,3,4] y) {
        a = Transpose<perm=[0,2,1]>(x) b = PRelu(W[1,4,3], a) y = Transpose<perm=[0,2,1]>(b) }""")


def test_an_einsum_of_one_operand_keeps_its_order():
    assert is_left_alone("""(float[2,1,4] x) => (float[4,1] y) {
        a = Transpose<perm=[0,2,1]>(x) y = Einsum<equation="dce->ce">(a) }""")


def test_slices_that_keep_each_piece_whole_stay_after_the_split():
    assert is_left_alone("""(float[N,4,6] x) => (float[N,2,3] y, float[N,2,3] z) {
        p, q = Split<axis=1>(x, {2,2}) a = Slice(p, {0,1}, {2,4}, {1,2}) b = Slice(q, {0,1}, {2,4}, {1,2})
        y = Sin(a) z = Sin(b) }""")


def test_strings_that_slices_leave_out_are_not_cast():
    text = """(string[3] x, int64[1] m, int64[1] n) => (float[?] y, float[?] z) {
        a = Slice(x, {0}, m) b = Slice(x, {0}, n) y = Cast<to=1>(a) z = Cast<to=1>(b) }"""
    feed = {"x": np.array(["1", "2", "end"], object), "m": np.array([1]), "n": np.array([2])}
    assert is_left_alone(text, feeds=[feed])


def test_the_value_that_a_loop_must_carry_keeps_those_that_it_reads():
    text = """(float[1] x, float[2] u, float[2] w) => (float[?] y) {
        p, q, y = Loop(#3, , u, w) <body = b (int64 i, bool c, float[?] a, float[?] d)
            => (bool k, float[?] a2, float[?] d2, float s) {
            k = Identity(c) m = Mul(a, d) a2 = Concat<axis=0>(m, x) d2 = Concat<axis=0>(d, x)
            s = Cast<to=1>(i) }> }"""
    assert is_left_alone(text)


@pytest.mark.parametrize(("kind", "code", "item"), [("int64", 7, "i"), ("string", 8, "t")])
def test_trip_numbers_and_strings_stay_in_their_list(kind, code, item):
    text = f"""(float x) => ({kind}[?] y, float z) {{ e = SequenceEmpty<dtype={code}>()
        z, l = Loop(#3, , x, e) <body = b (int64 i, bool c, float a, seq({kind}) s)
            => (bool k, float a2, seq({kind}) s2) {{
            k = Identity(c) a2 = Sin(a) t = Cast<to=8>(i) s2 = SequenceInsert(s, {item}) }}>
        y = ConcatFromSequence<axis=0, new_axis=1>(l) }}"""
    assert "SequenceInsert" in ops_after(text)


def test_a_long_roll_gets_no_table_of_indices():
    text = """(float[N,1000,16] x) => (float[N,1000,16] y) {
        a = Slice(x, {1}, {END}, {1}) b = Slice(x, {0}, {1}, {1}) y = Concat<axis=1>(a, b) }"""
    assert ops_after(text) == "Split Concat"


def test_a_list_that_is_read_after_every_insertion_is_not_spelt_out_each_time():
    steps = [f"s{i + 1} = SequenceInsert(s{i}, x) a{i} = SequenceAt(s{i + 1}, n)" for i in range(100)]
    text = f"""(float[2] x, int64 n) => (float[2] y) {{ s0 = SequenceConstruct(x) {" ".join(steps)}
        y = Sum({", ".join(f"a{i}" for i in range(100))}) }}"""
    result = optimized(text, feeds=[{"x": np.ones(2, np.float32), "n": np.array(0)}])
    assert sum(len(node.input) for node in result.model.graph.node) < 700
