import pytest

from tests.passes.layout.helpers import is_left_alone, model_of, ops_after, optimized
from tests.support import ORT_ONLY, check, make_feed


def rotated(x):
    return f"""{x}a = Slice({x}, {{0}}, {{2}}, {{3}}) {x}b = Slice({x}, {{2}}, {{END}}, {{3}})
        {x}n = Neg({x}b) {x}c = Concat<axis=-1>({x}n, {x}a)
        {x}s = Mul({x}c, sin) {x}m = Mul({x}, cos) {x}r = Add({x}m, {x}s)"""


def attention(source, result):
    return f"""{source}q, {source}k = Split<axis=1>({source}, {{4,2}})
        {rotated(source + "q")} {rotated(source + "k")}
        {source}u = Unsqueeze({source}kr, {{2}}) {source}e = Expand({source}u, {{1,1,2,1,1}})
        {source}g = Reshape({source}e, {{0,4,3,4}}) {source}t = Transpose<perm=[0,1,3,2]>({source}g)
        {source}p = MatMul({source}qr, {source}t) {result} = Mul({source}p, half)"""


def test_queries_and_keys_rotate_together_and_layers_share_the_tables():
    result = optimized(f"""(float[N,6,3,4] a, float[N,6,3,4] b, float[3,4] cos, float[3,4] sin)
        => (float[N,4,3,3] y, float[N,4,3,3] z) <float half = {{0.5}}> {{
        {attention("a", "y")} {attention("b", "z")} }}""")
    each = {"Split": 2, "Concat": 1, "Add": 1, "Gather": 1, "Transpose": 1, "MatMul": 1}
    assert result.counts == {op: 2 * count for op, count in each.items()} | {"Mul": 2 * 2 + 3}


def test_pieces_with_their_own_norm_weights_share_the_norm():
    norm = "{0}p = Mul({0}, {0}) {0}m = ReduceMean({0}p, {{-1}}) {0}d = Div({0}, {0}m) {0}w = Mul({0}d, W[4])"
    text = f"""(float[N,6,3,4] x) => (float[N,4,3,4] qw, float[N,2,3,4] kw) {{
        q, k = Split<axis=1>(x, {{4,2}}) {norm.format("q")} {norm.format("k")} }}"""
    assert ops_after(text) == "Mul ReduceMean Div Mul Split"


def test_a_reduction_along_the_split_axis_is_not_shared():
    assert is_left_alone("""(float[N,6] x) => (float[N,1] y, float[N,1] z) {
        p, q = Split<axis=1>(x, {4,2}) y = ReduceSum(p, {1}) z = ReduceSum(q, {1}) }""")


def test_interleaved_pairs_rotate_with_one_gather():
    text = """(float[N,3,6] x) => (float[N,3,6] y) {
        even = Slice(x, {0}, {END}, {2}, {2}) odd = Slice(x, {1}, {END}, {2}, {2}) n = Neg(odd)
        a = Unsqueeze(n, {3}) b = Unsqueeze(even, {3}) c = Concat<axis=-1>(a, b) r = Reshape(c, {0,3,6})
        y = Mul(r, W[3,6]) }"""
    assert ops_after(text) == "Gather Mul"


def test_whole_copies_of_the_heads_are_no_repeat_of_each():
    text = """(float[N,2,3,4] x) => (float[N,6,3,4] y) {
        u = Unsqueeze(x, {%d}) e = Expand(u, {%s}) y = Reshape(e, {0,6,3,4}) }"""
    assert ops_after(text % (2, "1,1,3,1,1")) == "Gather"
    assert is_left_alone(text % (1, "1,3,1,1,1"))


def test_a_single_head_is_broadcast():
    text = """(float[N,3,5,4] q, float[N,1,5,4] k) => (float[N,3,5,5] y) {
        u = Unsqueeze(k, {2}) e = Expand(u, {1,1,3,1,1}) r = Reshape(e, {0,3,5,4})
        t = Transpose<perm=[0,1,3,2]>(r) y = MatMul(q, t) }"""
    assert ops_after(text) == "Transpose MatMul"


def layers(count, kind="float"):
    layer = """m{1} = MatMul(x{0}, W[4,4]) a{1} = Add(m{1}, W[4])
        s{1} = Add(a{1}, x{0}) x{1} = Softmax<axis=2>(s{1})"""
    body = " ".join(layer.format(index, index + 1) for index in range(count))
    return f"({kind}[N,T,4] x0) => ({kind}[N,T,4] x{count}) {{ {body} }}"


def test_the_stream_between_layers_is_a_matrix_even_when_empty():
    model = model_of(layers(8))
    sizes = [(2, 3), (1, 1), (0, 3), (2, 0), (0, 0)]
    result = check(model, feeds=[make_feed(model, N=n, T=t) for n, t in sizes], target=ORT_ONLY)
    assert (result.counts["Gemm"], result.counts["Reshape"], result.counts["MatMul"]) == (8, 2, 0)


def test_the_stream_keeps_its_rank_where_no_reshape_could_restore_an_empty_one():
    assert is_left_alone(layers(8), opset=13, target=ORT_ONLY)
    assert optimized(layers(8).replace("N,T", "N,3"), opset=13, target=ORT_ONLY).counts["Gemm"] == 8


@pytest.mark.parametrize("text", [layers(2), layers(8).replace("axis=2", "axis=1")])
def test_the_stream_keeps_its_rank_where_that_takes_no_more_nodes(text):
    assert is_left_alone(text)


def test_reshapes_around_gemms_go():
    text = """(float[N,3,4] x) => (float[N,3,4] y) {
        a = Reshape(x, {-1,4}) b = Gemm(a, W[4,8], W[8]) c = Reshape(b, {-1,3,8})
        n = LayerNormalization(c, W[8]) d = Reshape(n, {-1,8})
        e = Gemm(d, W[8,4], W[4]) y = Reshape(e, {-1,3,4}) }"""
    assert ops_after(text) == "Reshape Gemm LayerNormalization Gemm Reshape"


def test_the_stream_starts_after_a_norm_and_not_inside_it():
    norm = "m = ReduceMean(x, {-1}) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s, {-1}) x0 = Div(d, v)"
    text = layers(8).replace("N,T,4] x0) =>", "N,T,4] x) =>").replace("{ m1", "{ " + norm + " m1")
    ops = optimized(text, target=ORT_ONLY).ops
    assert ops.index("Div") < ops.index("Reshape") < ops.index("Gemm")
