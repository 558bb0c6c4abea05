"""Valid models with rare types, old opsets and clashing names, on which a rule's usual reasoning fails."""

import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.errors import GateError
from tests.support import ORT_ONLY, assert_same, check, make_feed, operators, parse, run

FLOAT8, INT4, BFLOAT16 = 17, 22, 16


def converted(model, opset, feed):
    result = onnxfold.optimize(model, verify=False, opset=opset).model
    onnx.checker.check_model(result, full_check=True)
    assert_same(run(model, feed), run(result, feed))
    return result


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (
            """n = Constant<value=int64 {3}>() t = Constant<value=bool {1}>()
            r = Loop<body = b (int64 i, bool go, float[2] w) => (bool on, float[2] o) {
                on = Identity(go) o = Add(w, a) }>(n, t, z)""",
            [31, 61],
        ),
        (
            """s = Constant<value=float[2,2] {1,2,3,4}>()
            r = Scan<num_scan_inputs=1, body = b (float[2] h, float[2] w) => (float[2] o) {
                p = Mul(w, a) o = Add(h, p) }>(z, s)""",
            [41, 121],
        ),
    ],
)
def test_body_input_of_a_function_does_not_hide_the_callers_value(work, expected):
    model = parse(
        f"""(float[2] x) => (float[2] y) <float[2] w = {{10, 20}}> {{ r = local.f(w) y = Add(x, r) }}
        <domain: "local", opset_import: ["": 18]>
        f (a) => (r) {{ z = Constant<value=float[2] {{1, 1}}>() {work} }}""",
        domains=["local"],
    )
    result = check(model)
    assert result.ops == ["Add"]
    assert run(result.model, {"x": np.zeros(2, np.float32)})[0].tolist() == expected


@pytest.mark.parametrize("op", ["Max", "Min", "Sum", "Mean"])
@pytest.mark.parametrize(("opset", "count"), [(7, 2), (8, 1)])
def test_variadic_operators_broadcast_only_from_opset_8(op, opset, count):
    text = f"""(float[3,2] x, float[3,1] s) => (float[3,1] p, float[3,1] q) {{
        a, b = Split<axis=1>(x) c = {op}(a, s) d = {op}(b, s) p = Tanh(c) q = Tanh(d) }}"""
    assert check(parse(text, opset=opset)).counts[op] == count


@pytest.mark.parametrize(("opset", "count"), [(10, 2), (11, 1)])
def test_branches_return_different_shapes_only_from_opset_11(opset, count):
    text = """(bool c, float[2] x, float[3] u) => (float y) {
        y = If<then_branch = t () => (float o) { b = Neg(x) o = ReduceMax<keepdims=0>(b) },
               else_branch = e () => (float p) { d = Abs(u) p = ReduceMax<keepdims=0>(d) }>(c) }"""
    assert check(parse(text, opset=opset), target=ORT_ONLY).counts["ReduceMax"] == count
    assert check(parse(text, opset=opset)).counts["ReduceMax"] == 2  # Unequal shapes are not portable.


@pytest.mark.parametrize(("opset", "dtype"), [(13, BFLOAT16), (19, FLOAT8)])
def test_if_returns_no_type_that_it_may_lack(opset, dtype):
    text = f"""(bool c, float[2] x, double[2] u) => (float[2] y) {{
        y = If<then_branch = t () => (float[2] o) {{ b = Cast<to={dtype}>(x) o = Cast<to=1>(b) }},
               else_branch = e () => (float[2] p) {{ d = Cast<to={dtype}>(u) p = Cast<to=1>(d) }}>(c) }}"""
    assert check(parse(text, opset=opset)).counts["Cast"] == 4


def test_if_does_not_come_between_quantize_and_dequantize():
    text = """(bool c, float[2] x) => (float[2] y) <float s = {0.5}> {
        y = If<then_branch = t () => (float[2] o) { q = QuantizeLinear(x, s) o = DequantizeLinear(q, s) },
               else_branch = e () => (float[2] p) { n = Neg(x) r = QuantizeLinear(n, s)
                                                    p = DequantizeLinear(r, s) }>(c) }"""
    assert check(parse(text, opset=21)).counts["DequantizeLinear"] == 2


@pytest.mark.parametrize(
    ("opset", "middle"),
    [
        (19, f"q = Cast<to={FLOAT8}>(e) a = Cast<to=1>(q) d = Cast<to=11>(q) w = Cast<to=1>(d)"),
        (
            21,
            f"""q = QuantizeLinear<output_dtype={INT4}>(e, half)
            a = DequantizeLinear(q, half) w = DequantizeLinear(q, quarter)""",
        ),
    ],
)
def test_shape_does_not_move_to_a_rare_type(opset, middle):
    text = f"""(float[N] x, float[M] u) => (float[?] y, float[?] w, float[?] k)
        <float half = {{0.5}}, float quarter = {{0.25}}> {{
        e = Concat<axis=0>(x, u) {middle} r = Relu(a) y = Neg(r) s = Shape(r) k = ConstantOfShape(s) }}"""
    nodes = check(parse(text, opset=opset)).model.graph.node
    assert [node.input[0] != "q" for node in nodes if node.op_type == "Shape"] == [True]


def test_reshapes_of_float8_become_no_other_operator():
    text = f"""(float[N,4] x) => (float[?,1,4] y) <int64[3] s = {{0,2,2}}, int64[3] t = {{0,1,4}}> {{
        q = Cast<to={FLOAT8}>(x) a = Reshape(q, s) r = Reshape(a, t) y = Cast<to=1>(r) }}"""
    assert set(check(parse(text, opset=21)).ops) == {"Cast", "Reshape"}


@pytest.mark.parametrize(
    "work",
    [
        "a = Abs(s) r = Reshape(flat, a) t = Det(r)",
        "a = Abs(s) r = Reshape(flat, a) t = Softmax<axis=2>(r)",
        "zeros = Sub(s, s) t = Slice(x, zeros, s, axes, zeros)",
        "d = Gather(s, zero) step = Sub(d, d) r = Range(zero, d, step) t = Cast<to=1>(r)",
    ],
)
def test_branch_goes_where_folding_shows_an_illegal_operand(work):
    model = parse(
        f"""(bool c, float[4,4] x, float[2,3] w, float[6] flat) => (float y)
        <int64[2] axes = {{0,1}}, int64 zero = {{0}}> {{
        y = If<then_branch = t () => (float o) {{ s = Shape(w) {work} o = ReduceSum<keepdims=0>(t) }},
               else_branch = e () => (float p) {{ p = ReduceSum<keepdims=0>(x) }}>(c) }}""",
        opset=13,
    )
    assert check(model, feeds=[make_feed(model) | {"c": np.array(False)}]).ops == ["ReduceSum"]


def test_adding_filled_zeros_stays_before_a_reciprocal():
    text = """(float[2] x, int64[2] s) => (float[?,?] y) {
        z = ConstantOfShape(s) a = Add(z, x) y = Reciprocal(a) }"""
    feed = {"x": np.float32([-0.0, 1]), "s": np.int64([1, 2])}
    assert run(check(parse(text), feeds=[feed]).model, feed)[0].tolist() == [[np.inf, 1]]


def test_cast_through_an_integer_stays_before_a_reciprocal():
    text = """(int8[2] x) => (float[2] y) <float m = {-1}> {
        f = Cast<to=1>(x) a = Mul(f, m) i = Cast<to=6>(a) b = Cast<to=1>(i) y = Reciprocal(b) }"""
    feed = {"x": np.int8([0, 1])}
    assert run(check(parse(text), feeds=[feed]).model, feed)[0].tolist() == [np.inf, -1]


@pytest.mark.parametrize(
    ("mask", "values", "dims"),
    [
        ("M,1,S,T", "T", {"B": 1, "M": 3}),
        ("3,1,S,T", "T", {"B": 1}),
        ("1,1,L,T", "T", {"S": 1, "L": 3}),
        ("1,1,S,U", "U", {"T": 1, "U": 3}),
    ],
)
def test_mask_that_may_enlarge_the_scores_is_not_fused(mask, values, dims):
    model = parse(
        f"""(float[B,2,S,4] q, float[B,2,T,4] k, float[B,2,{values},4] v, bool[{mask}] m)
        => (float[?,?,?,?] y) <float half = {{0.5}}, float low = {{-1e9}}> {{
        t = Transpose<perm=[0,1,3,2]>(k) r = MatMul(q, t) s = Mul(r, half) a = Where(m, s, low)
        p = Softmax<axis=-1>(a) y = MatMul(p, v) }}"""
    )
    assert "Attention" not in operators(converted(model, 23, make_feed(model, **dims)))


@pytest.mark.parametrize(
    ("clip", "source", "target", "top"),
    [("Clip<min=0.0>(x)", 10, 13, np.inf), ("Clip(x, zero)", 13, 10, 65504)],
)
def test_converted_float16_clip_keeps_its_default_bound(clip, source, target, top):
    model = parse(f"(float16[2] x) => (float16[2] y) {{ y = {clip} }}", {"zero": np.float16(0)}, opset=source)
    feed = {"x": np.float16([np.inf, -1])}
    assert run(converted(model, target, feed), feed)[0].tolist() == [top, 0]


RESIZE = """(float[1,1,4,4] x, float[Z] scales, int64[{}] sizes) => (float[?,?,?,?] y)
    <float[0] roi = {{}}> {{ y = Resize(x, roi, scales, sizes) }}"""


def test_converted_resize_drops_scales_that_must_be_empty():
    model = parse(RESIZE.format(4), opset=11)
    result = converted(model, 18, make_feed(model, Z=0) | {"sizes": np.int64([1, 1, 8, 8])})
    assert result.graph.node[0].input == ["x", "", "", "sizes"]


def test_resize_is_not_converted_where_either_operand_may_be_empty():
    with pytest.raises(GateError, match="scales or its sizes"):
        onnxfold.optimize(parse(RESIZE.format("Y"), opset=11), verify=False, opset=18)


def test_function_with_a_rare_type_inside_is_inlined():
    text = f"""(float[2] x) => (float[2] y) {{ y = local.f(x) }}
        <domain: "local", opset_import: ["": 21]>
        f (a) => (r) {{ q = Cast<to={FLOAT8}>(a) r = Cast<to=1>(q) }}"""
    assert check(parse(text, opset=21, domains=["local"])).ops == ["Cast", "Cast"]
