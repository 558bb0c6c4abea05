import pytest

from tests.passes.layout.helpers import is_left_alone, model_of, ops_after, optimized
from tests.support import rewritten

IN, OUT = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"


def between(body):
    return f"(float[N,2,3,4] x) => (float[?,?,?,?] y) {{ a = {IN}(x) {body} y = {OUT}(b) }}"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (18, "m = Mul(a, W[2]) b = Relu(m)"),
        (18, "b = PRelu(a, W[4,2])"),
        (18, "s = Sigmoid(a) b = Mul(a, s)"),
        (18, "m = ReduceMean(a, {1,2}) b = Sub(a, m)"),
        (11, "m = ReduceMean<axes=[-1]>(a) b = Sub(a, m)"),
        (18, "m = ReduceMean(a, {3}) d = Sub(a, m) s = Mul(d, d) v = ReduceMean(s, {3}) b = Div(d, v)"),
        (18, "b = Softmax(a)"),
        (18, "r = Relu(a) b = Concat<axis=3>(a, r)"),
        (18, "p, q = Split<axis=2>(a, {1,3}) b = Add(p, q)"),
        (18, "b = Pad(a, {0,1,2,0,0,3,0,1})"),
        (18, 'b = Pad<mode="reflect">(a, {1,2}, "", {-2})'),
        (10, "b = Pad<pads=[0,1,2,0,0,3,0,1]>(a)"),
        (18, "b = Slice(a, {0,1}, {1,3})"),
        (18, "b = Slice(a, {-1}, {-END}, {2}, {-2})"),
        (9, "b = Slice<starts=[0,1], ends=[1,3]>(a)"),
        (18, "b = Tile(a, {1,2,1,3})"),
        (18, "b = CumSum(a, #1)"),
        (18, "b = Gather<axis=2>(a, {3,0,0})"),
        (18, "i = ArgMax<axis=-1>(a) b = Cast<to=1>(i)"),
    ],
)
def test_transposes_cancel_across(opset, body):
    assert "Transpose" not in optimized(between(body), opset).ops


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "b = Softmax<axis=2>(a)"),
        (18, "b = LayerNormalization(a, W[2])"),
        (18, "b = MatMul(a, W[2,5])"),
        (18, "q = QuantizeLinear(a, W[]) d = DequantizeLinear(q, W[]) b = Relu(d)"),
    ],
)
def test_transposes_stay_around(opset, body):
    assert optimized(between(body), opset).counts["Transpose"] == 2


def test_a_residual_network_in_the_other_layout_keeps_one_transpose_at_each_end():
    block = """t{1} = %s(r{0}) c{1} = Conv(t{1}, W[2,2,1,1]) u{1} = %s(c{1})
        s{1} = Add(u{1}, r{0}) r{1} = Relu(s{1})"""
    blocks = " ".join(block.format(i, i + 1) % (OUT, IN) for i in range(4))
    result = optimized(f"(float[N,3,4,2] r0) => (float[N,3,4,2] r4) {{ {blocks} }}")
    assert result.counts["Transpose"] == 2


def test_a_reduction_that_drops_the_moved_axes_needs_no_transpose():
    text = f"(float[N,2,3,4] x) => (float[N,2] y) {{ a = {IN}(x) %s y = ReduceMean<keepdims=0>(r, {{1,2}}) }}"
    assert ops_after(text % "r = Identity(a)") == "ReduceMean"
    assert ops_after(text % "r = Relu(a)") == "Relu ReduceMean"


def test_a_transpose_cancels_one_behind_an_unsqueeze():
    text = """(float[N,2,3] x) => (float[N,2,3,1] y) {
        t = Transpose<perm=[0,2,1]>(x) m = Mul(t, W[3,1])
        u = Unsqueeze(m, {3}) y = Transpose<perm=[0,2,1,3]>(u) }"""
    assert ops_after(text) == "Mul Unsqueeze"


def test_two_small_transposes_do_not_become_a_large_one():
    assert is_left_alone("""(float[50,1,2] a, float[1,50,2] b) => (float[2,50,50] y) {
        s = Transpose<perm=[2,0,1]>(a) t = Transpose<perm=[2,0,1]>(b) y = Add(s, t) }""")


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(a) y = MatMul(t, b)",
        "t = Transpose(b) y = Gemm<transA=1, transB=1>(a, t, W[5])",
        "t = Transpose(b) p = MatMul(t, a) y = Transpose(p)",
        "p = Gemm<transA=1, alpha=2.0>(b, a, W[3]) y = Transpose(p)",
    ],
)
def test_transposes_go_into_gemm(body):
    assert ops_after(f"(float[4,3] a, float[4,5] b) => (float[3,5] y) {{ {body} }}") == "Gemm"


@pytest.mark.parametrize(("kind", "opset"), [("int32", 18), ("float", 9)])
def test_matmul_stays_where_gemm_cannot_run(kind, opset):
    text = f"({kind}[4,3] a, {kind}[4,5] b) => ({kind}[3,5] y) {{ t = Transpose(a) y = MatMul(t, b) }}"
    assert is_left_alone(text, opset)


def test_transposes_go_into_an_equation():
    text = """(float[2,3,4] a, float[2,4,5] b) => (float[5,4,3] y) {
        t = Transpose<perm=[1,2,0]>(a) e = Einsum<equation="ijk,kjl->jil">(t, b)
        y = Transpose<perm=[2,0,1]>(e) }"""
    assert ops_after(text) == "Einsum"


def test_an_equation_whose_operands_may_be_empty_is_not_changed():
    assert is_left_alone("""(float[3,N] a) => (float[3,3] y) {
        t = Transpose(a) y = Einsum<equation="ij,jk->ik">(a, t) }""")


def test_a_norm_follows_swapped_batch_axes_only_if_its_weights_do_not_span_them():
    text = """(float[3,3,4] x) => (float[3,3,4] y) {
        t = Transpose<perm=[1,0,2]>(x) n = LayerNormalization(t, W[%s]) y = Transpose<perm=[1,0,2]>(n) }"""
    assert ops_after(text % "4") == "LayerNormalization"
    assert rewritten(model_of(text % "3,4")).counts["Transpose"] == 2
