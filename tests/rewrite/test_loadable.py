"""Sizes that the source hid from onnx, and that it would reject or misread in the result."""

import numpy as np
import onnx
import pytest

from onnxfold import optimize
from tests.support import assert_same, check, check_plainly, normal, parse, plain_session, rewritten, run

# `r` is `x`, of which onnx knows only the rank.
HIDE = "s = Shape(x) k = Abs(s) r = Reshape(x, k)"
DROPPED_WINDOW = "<kernel_shape=[1], strides=[2], ceil_mode=1>"


def declared(model):
    return [
        dim.dim_param or dim.dim_value or None for dim in model.graph.output[0].type.tensor_type.shape.dim
    ]


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
def test_a_pool_whose_last_window_is_dropped_rounds_down(pool):
    text = f"(float[1,1,4] x) => (float[?,?,?] y) {{ {HIDE} p = {pool}{DROPPED_WINDOW}(r) y = Add(p, w) }}"
    assert check(parse(text, {"w": normal(2)}, opset=19)).ops == [pool, "Add"]


@pytest.mark.parametrize(
    ("pool", "hidden"),
    [("MaxPool<", False), ("AveragePool<", False), ("AveragePool<count_include_pad=1, ", True)],
)
def test_a_pool_that_rounds_up_on_another_axis(pool, hidden):
    text = f"""(float[1,1,6,6] x) => (float[?,?,?,?] y) {{ {HIDE}
        p = {pool}kernel_shape=[2,3], strides=[3,2], ceil_mode=1>(r) y = Add(p, w) }}"""
    assert ("Loop" in check(parse(text, {"w": normal(2, 3)}, opset=19)).ops) == hidden


def test_a_pool_that_the_source_showed_stays():
    model = parse(f"(float[1,1,4] x) => (float[1,1,3] y) {{ p = MaxPool{DROPPED_WINDOW}(x) y = Neg(p) }}")
    assert check(model).model.graph.node == model.graph.node


@pytest.mark.parametrize(
    ("body", "size"),
    [
        (f"p = MaxPool{DROPPED_WINDOW}(x)", 5),
        ('p = Resize(x, "", scales)', 7),
        ('p = MaxPool<kernel_shape=[2], strides=[2], dilations=[2], auto_pad="SAME_UPPER">(x)', 4),
    ],
)
def test_a_size_that_a_fixed_dim_shows(body, size):
    weights = {"w": normal(size), "scales": np.float32([1, 1, 0.7])}
    model = parse(f"(float[1,1,T] x) => (float[?,?,?] y) {{ {body} y = Add(p, w) }}", weights)
    result, feed = optimize(model, dim={"T": 10}, verify=False).model, {"x": normal(1, 1, 10)}
    onnx.checker.check_model(result, full_check=True)
    assert_same(run(model, feed), plain_session(result).run(None, feed))


@pytest.mark.parametrize("opset", [10, 18])
@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(r, w)",
        'p = Einsum<equation="ijk,jk->ij">(r, w)',
        "p = Softmax<axis=2>(r)",
        "p = Conv(r, w)",
        "p = DepthToSpace<blocksize=2>(r)",
        "p, o = Split<axis=1>(r)",
    ],
)
def test_a_node_that_onnx_rejects_in_a_branch_never_taken(body, opset):
    if "Einsum" in body and opset < 12:
        body = "p = Flatten<axis=3>(r)"
    text = f"""(float[2,3] x, bool c) => (float[?,?] y) {{ s = Shape(x) m = Cast<to=1>(s) a = Abs(m)
        b = Cast<to=9>(a) k = Compress(s, b) r = Reshape(x, k)
        y = If(c) <then_branch = t () => (float[?,?] p) {{ {body} }},
                   else_branch = e () => (float[?,?] q) {{ q = Neg(r) }}> }}"""
    check_plainly(
        parse(text, {"w": normal(5, 5)}, opset=opset), feeds=[{"x": normal(2, 3), "c": np.array(False)}]
    )


def test_minus_one_in_an_output_gives_way_only_to_a_known_size():
    result = check(parse(f"(float[2,3] x) => (float[2,-1] y) {{ {HIDE} y = Neg(r) }}"))
    assert (result.ops, declared(result.model)) == (["Neg"], [2, None])
    result = check(parse(f"(float[2,T] x) => (float[2,-1] y) {{ {HIDE} y = Neg(r) }}"))
    assert declared(result.model) == [2, -1]


def test_a_wrongly_declared_output_keeps_its_declaration_and_stays_valid():
    result = check(parse(f"(float[2,3] x) => (float[1,3] y) {{ {HIDE} y = Neg(r) }}"))
    assert declared(result.model) == [1, 3]
    assert any("hides the shape" in note for note in result.log.notes)


def test_nothing_is_hidden_that_onnx_cannot_see():
    model = parse("(float[2,3] x, int64[K] axes) => (float[?] y) { y = ReduceSum(x, axes) }")
    assert check(model, feeds=[{"x": normal(2, 3), "axes": np.int64([1])}]).ops == ["ReduceSum"]


def test_nothing_is_hidden_where_the_source_was_as_wrong():
    assert rewritten(parse("(float[2,3] x) => (float[1,3] y) { y = Neg(x) }")).ops == ["Neg"]


@pytest.mark.parametrize(
    "body",
    [
        """y = If(c) <then_branch = t () => (float[1,3] p) { p = Sin(r) },
                      else_branch = e () => (float[1,3] q) { q = Cos(r) }>""",
        "y = Scan(r) <num_scan_inputs=1, body = b (float[1] row) => (float[1] p) { p = Sin(row) }>",
    ],
)
def test_a_body_loses_a_wrong_declaration(body):
    model = parse(f"(float[2,3] x, bool c) => (float[?,?] y) {{ {HIDE} {body} }}")
    result = rewritten(model)
    onnx.checker.check_model(result.model, full_check=True)
    plain_session(result.model)
    assert "Loop" not in result.ops


def test_an_empty_stack_keeps_the_sizes_that_only_value_info_had():
    text = """(float[T] x, int64 n) => (float[?,?] y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[?] step) <float[4] e> {
            d = Identity(c) f = Cast<to=1>(i) e = Add(x, f) step = Sin(e) }> }"""
    model = parse(text.replace('Loop(n, "")', "Loop(n, go)"), {"go": np.array(True)})
    feeds = [{"x": normal(4), "n": np.array(trips, np.int64)} for trips in (0, 2)]
    assert run(model, feeds[0])[0].shape == (0, 4)
    check(model, feeds=feeds)


def test_the_attributes_of_a_classical_model_are_not_decoded(monkeypatch):
    decoded = []
    monkeypatch.setattr("onnxfold.ir.node.decode_attribute", lambda proto: decoded.append(proto.name))
    node = "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0], intercepts=[0.5]>(x)"
    model = parse(f"(float[N,2] x) => (float[N,1] y) {{ {node} }}", domains=["ai.onnx.ml"])
    assert len(rewritten(model).ops) == 1
    assert decoded == []


@pytest.mark.parametrize("axes", ["3,2", "2,3"])
def test_an_old_squeeze_lists_its_axes_in_order(axes):
    text = f"""(float[2,3] x, int64[4] t) => (float[?,?] y) {{
        r = Reshape(x, t) y = Squeeze<axes=[{axes}]>(r) }}"""
    result = check(parse(text, opset=10), feeds=[{"x": normal(2, 3), "t": np.array([3, 2, 1, 1])}])
    assert result.ops == ["Reshape", "Squeeze"]


def after_a_free_buffer(call, x, z, opset):
    """`a` has the shape of `x`, and its buffer is free when the call runs."""
    text = f"""(float[{x}] x, float[{z}] z, bool flag) => (float[?,?] y) {{ {HIDE}
        a = Sin(r) b = Cos(a) c = {call} d = Sin(c) y = Cos(d) }}"""
    return parse(text, opset=opset)


SWAPPED = 'Einsum<equation="ij,ij->ji">(b, z)'
BRANCHES = """If(flag) <then_branch = t () => (float[] p) { p = Neg(b) },
    else_branch = e () => (float[] q) { q = Neg(z) }>"""


@pytest.mark.parametrize(
    ("call", "x", "z", "opset", "loops"),
    [
        (SWAPPED, "1,1", "1,M", 18, 0),
        ('Einsum<equation="ij,ij,ij->ij">(b, z, z)', "1,1", "1,M", 18, 1),
        ('Einsum<equation="ij,ij,ij->ij">(b, z, z)', "1,N", "1,M", 18, 0),
        ('Einsum<equation="...j,...j,...j->...j">(b, z, z)', "1,N", "1,M", 18, 0),
        ("PRelu(b, z)", "1,1", "1,M", 18, 1),
        ("PRelu(b, z)", "1,N", "1,M", 18, 0),
        (BRANCHES, "1,1", "1,M", 10, 2),
        (BRANCHES, "1,N", "1,M", 10, 0),
    ],
)
def test_a_size_that_onnx_takes_from_the_wrong_operand(call, x, z, opset, loops):
    model = after_a_free_buffer(call, x, z, opset=opset)
    feeds = [{"x": normal(1, 1), "z": normal(1, size), "flag": np.array(False)} for size in (1, 3)]
    assert check(model, feeds=feeds).counts["Loop"] == loops


def test_a_missed_broadcast_is_mended_though_the_source_showed_it():
    """Only the result tells the runtime that `a` has the size which it expects of the Einsum."""
    text = """(float[1,1] x, float[1,M] z) => (float[?,?] y) { s = Shape(x) k = Abs(s) r = Reshape(x, k)
        a = Softmax(r) b = Softmax(a) m = Mul(b, z)
        c = Einsum<equation="ij,ij->ji">(x, m) d = Softmax(c) y = Softmax(d) }"""
    result = check(parse(text), feeds=[{"x": normal(1, 1), "z": normal(1, 3)}], only=["merge-twins"])
    assert not result.rules
    assert "Loop" not in result.ops


def test_an_einsum_that_onnx_reads_right_stays():
    text = '(float[1,M] x, float[1,1] z) => (float[?,?] y) { y = Einsum<equation="ij,ij->ji">(x, z) }'
    assert rewritten(parse(text)).model.graph.node == parse(text).graph.node


@pytest.mark.parametrize(
    ("call", "loops"),
    [
        ('MaxPool<kernel_shape=[2], strides=[3], auto_pad="VALID", ceil_mode=1>(r)', 0),
        ('AveragePool<kernel_shape=[2], strides=[3], auto_pad="SAME_UPPER", ceil_mode=1>(r)', 1),
        ('MaxPool<kernel_shape=[2], strides=[2], dilations=[2], auto_pad="SAME_UPPER">(r)', 1),
        ('MaxPool<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER", ceil_mode=1>(r)', 0),
        ('ConvTranspose<strides=[2], output_padding=[1], auto_pad="SAME_UPPER">(r, w)', 1),
        ('ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(r, w)', 0),
    ],
)
def test_a_size_that_onnx_counts_otherwise(call, loops):
    """A plain session would fold the Shape to what onnx claims."""
    text = f"(float[1,1,6] x) => (int64[3] y) {{ {HIDE} p = {call} y = Shape(p) }}"
    model = parse(text, {"w": normal(1, 1, 2)}, opset=19)
    result, feed = rewritten(model), {"x": normal(1, 1, 6)}
    assert_same(run(model, feed), plain_session(result.model).run(None, feed))
    assert result.counts["Loop"] == loops


def test_a_squeeze_of_no_axes_which_onnx_takes_to_do_nothing():
    text = """(float[1,3] x) => (int64[?] y) { s = Shape(x) b = Cast<to=9>(s) k = Compress(s, b)
        r = Reshape(x, k) p = Squeeze(r, none) y = Shape(p) }"""
    check_plainly(parse(text, {"none": np.zeros(0, np.int64)}), [{"x": normal(1, 3)}])
