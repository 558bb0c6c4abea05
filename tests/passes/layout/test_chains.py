import pytest

from tests.passes.layout.helpers import is_left_alone, model_of, ops_after
from tests.support import ORT_ONLY, check, make_feed, normal


@pytest.mark.parametrize(
    ("shapes", "body", "ops"),
    [
        ("N,3,4>4,N,3", "a = Transpose<perm=[1,0,2]>(x) b = Transpose<perm=[2,1,0]>(a)", "Transpose"),
        ("N,3,4>N,3,4", "a = Transpose(x) b = Transpose(a)", ""),
        ("N,T>N,1,1,T", "a = Unsqueeze(x, {1}) b = Unsqueeze(a, {2})", "Unsqueeze"),
        ("N,T,6>N,T,3,2", "a = Reshape(x, {0,0,2,3}) b = Reshape(a, {0,0,3,2})", "Reshape"),
        ("N,T,6>?,6", "a = Unsqueeze(x, {0}) b = Flatten<axis=3>(a)", "Reshape"),
        ("N,T,M>?,M", "a = Unsqueeze(x, {0}) b = Flatten<axis=3>(a)", "Flatten"),
        ("N,4>N,4", "a = Unsqueeze(x, {1}) b = Squeeze(a, {-2})", ""),
        ("N,4,1,1>N,4", "a = Transpose<perm=[0,2,3,1]>(x) b = Flatten(a)", "Squeeze"),
        (
            "N,2,3,4>N,2,4,3",
            "a = Reshape(x, {-1,3,4}) t = Transpose<perm=[0,2,1]>(a) b = Reshape(t, {-1,2,4,3})",
            "Transpose",
        ),
        (
            "N,2,3,4>N,2,12",
            "a = Transpose<perm=[0,2,3,1]>(x) r = Reshape(a, {0,12,2}) b = Transpose<perm=[0,2,1]>(r)",
            "Reshape",
        ),
        (
            "N,6,4>4,N,3,2",
            "a = Transpose<perm=[0,2,1]>(x) r = Reshape(a, {0,4,2,3}) b = Transpose<perm=[1,0,3,2]>(r)",
            "Reshape Transpose",
        ),
        ("N,3,1>N,3", "b = ReduceMean<keepdims=0>(x, {2})", "Squeeze"),
        ("N,3,4>N,1,4", "a = ReduceMax<keepdims=0>(x, {1}) b = Unsqueeze(a, {1})", "ReduceMax"),
        ("N,3,4>N,4", "a = ReduceSum(x, {-2}) b = Squeeze(a, {1})", "ReduceSum"),
        (
            "N,12>N,12",
            "a = Reshape(x, {0,3,4}) r = Relu(a) m = Mul(r, W[4]) b = Reshape(m, {0,12})",
            "Reshape Relu Mul Reshape",
        ),
        (
            "N,12>N,12",
            "a = Reshape(x, {0,3,4}) r = Relu(a) m = Mul(r, W[3,4]) b = Reshape(m, {0,12})",
            "Relu Mul",
        ),
        ("N,3>N,3", "a = Unsqueeze(x, {2}) m = Add(a, W[3,1]) b = Squeeze(m, {2})", "Add"),
        ("N,1,1,5>N,1,1,8", "a = Squeeze(x, {1}) p = Pad(a, {0,0,1,0,0,2}) b = Unsqueeze(p, {2})", "Pad"),
        ("4>1,4,4", "a = Unsqueeze(x, {0,1}) c = Unsqueeze(x, {0,2}) b = Sub(a, c)", "Unsqueeze Sub"),
    ],
)
def test_a_chain_shortens(shapes, body, ops):
    source, result = shapes.split(">")
    text = f"(float[{source}] x) => (float[{result}] y) {{ {body} y = Neg(b) }}"
    assert ops_after(text).split() == [*ops.split(), "Neg"]


@pytest.mark.parametrize(
    ("shapes", "body"),
    [
        ("N,6,4>N,6,4", "a = Transpose<perm=[0,2,1]>(x) b = Reshape(a, {0,6,4})"),
        (
            "N,2,3>N,3,2",
            "a = Transpose<perm=[0,2,1]>(x) r = Reshape(a, {0,2,3}) b = Transpose<perm=[0,2,1]>(r)",
        ),
        ("N,3,4>1,N,4", "a = ReduceMax<keepdims=0>(x, {1}) b = Unsqueeze(a, {0})"),
        ("N,3,1>N,3", "b = ReduceL2<keepdims=0>(x, {2})"),
        ("N,64,64,1>N,64,64,1", "a = Squeeze(x, {3}) m = Mul(a, W[]) b = Unsqueeze(m, {3})"),
        ("N,4>1,N,4", "a = Unsqueeze(x, {0}) b = Add(a, x)"),
    ],
)
def test_a_chain_that_needs_its_nodes_stays(shapes, body):
    source, result = shapes.split(">")
    assert is_left_alone(f"(float[{source}] x) => (float[{result}] y) {{ {body} y = Neg(b) }}")


def test_a_zero_in_the_second_target_copies_the_size_between_the_reshapes():
    text = "(float[N,6] x) => (float[?,?,?] y) { a = Reshape(x, {0,2,3}) y = Reshape(a, {0,0,3,1}) }"
    assert ops_after(text.replace("?,?,?", "?,?,?,?")) == "Reshape"


def test_a_target_from_outside_may_hold_zeros():
    text = "(float[4,6] x, int64[3] s) => (float[?,?,?] y) { a = Reshape(x, {2,12}) y = Reshape%s(a, s) }"
    feeds = [{"x": normal(4, 6), "s": [0, 3, 4]}]
    assert ops_after(text % "", feeds=feeds) == "Reshape Reshape"
    feeds = [{"x": normal(4, 6), "s": [2, 3, 4]}]
    assert ops_after(text % "<allowzero=1>", feeds=feeds) == "Reshape"


def test_axes_merge_at_an_unknown_rank():
    text = """(float[2,M,3] x) => (float[?,?,?,?] y) {
        s = Squeeze(x) a = Unsqueeze(s, {1}) y = Unsqueeze(a, {0}) }"""
    model = model_of(text)
    assert check(model, feeds=[make_feed(model, M=1)], target=ORT_ONLY).ops == ["Squeeze", "Unsqueeze"]


def test_a_squeeze_of_all_unit_axes_needs_no_unsqueeze():
    model = model_of("(float[N,2] x) => (float[2] y) { a = Unsqueeze(x, {1}) y = Squeeze(a) }")
    assert check(model, feeds=[make_feed(model, N=1)]).ops == ["Squeeze"]


def test_a_transposed_cache_keeps_the_swap_that_matmul_reads_for_free():
    assert is_left_alone("""(float[N,3,2,4] x) => (float[N,2,3,4] keys, float[N,2,3,3] y) {
        keys = Transpose<perm=[0,2,1,3]>(x) t = Transpose<perm=[0,1,3,2]>(keys) y = MatMul(keys, t) }""")
