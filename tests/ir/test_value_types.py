"""The `value_info` of a rewritten model."""

import numpy as np
import onnx
import pytest

from tests.support import check, check_plainly, normal, parse, rewritten


def dims_of(graph):
    return {
        info.name: [dim.dim_param or dim.dim_value or None for dim in info.type.tensor_type.shape.dim]
        for info in graph.value_info
    }


def test_sizes_are_written_and_dynamic_dims_are_blank():
    model = parse(
        "(float[N,4] x) => (float[?,?] y) { e = Exp(x) p = MatMul(e, w) y = Sin(p) }", {"w": normal(4, 3)}
    )
    assert dims_of(check(model).model.graph) == {"e": [None, 4], "p": [None, 3]}


def test_bodies_are_described_too():
    model = parse("""(float[N,5] x, bool c) => (float[?,?] y) { e = Exp(x)
        y = If(c) <then_branch = t () => (float[?,?] p) { s = Sin(e) p = Erf(s) },
                   else_branch = f () => (float[?,?] q) { q = Cos(e) }> }""")
    graph = check(model).model.graph
    assert dims_of(onnx.helper.get_node_attr_value(graph.node[-1], "then_branch"))["s"] == [None, 5]


def test_stale_annotations_give_way():
    model = parse("(float[N,4] x) => (float[N,4] y) <float[2,4] r> { r = Exp(x) y = Sin(r) }")
    assert dims_of(rewritten(model).model.graph) == {"r": [None, 4]}


TOWERS = """(float[N,T,4] a, float[N,T,4] b) => (float[N,?,?] y) {
    ra = Reshape(a, same) pa = MatMul(ra, w) ha = Tanh(pa) ja = MatMul(ha, v) q = Sigmoid(ja)
    rb = Reshape(b, same) pb = MatMul(rb, v) hb = Tanh(pb) jb = MatMul(hb, w) k = Sigmoid(jb)
    t = Transpose<perm=[0,2,1]>(k) y = MatMul(q, t) }"""
WEIGHTS = {"same": np.int64([0, -1, 4]), "w": normal(4, 4), "v": normal(4, 4, seed=1)}


def test_inputs_that_share_a_name_may_differ_in_size():
    feed = {"a": normal(2, 5, 4), "b": normal(2, 7, 4)}
    dims = dims_of(check_plainly(parse(TOWERS, WEIGHTS), feeds=[feed]).model.graph)
    assert None not in dims["pa"] + dims["pb"]
    assert dims["pa"][1] != dims["pb"][1]
    assert dims["ha"] == [None, None, 4]


def test_a_trusted_name_is_passed_on():
    result = rewritten(parse(TOWERS, WEIGHTS), trust_dim_names=True)
    assert dims_of(result.model.graph)["pa"] == [None, None, 4]


def test_a_name_may_stand_for_two_axes_of_one_input():
    text = """(float[S,S] x) => (float[?,?] y) { r = Reshape(x, same) a = Sin(r) b = Cos(a)
        t = Transpose(b) c = Softmax(t) y = MatMul(c, x) }"""
    check_plainly(
        parse(text, {"same": np.int64([0, -1])}), feeds=[{"x": normal(2, 3)}], disable=["move-layout"]
    )


def test_a_name_that_an_output_claims_wrongly_stops_there():
    text = """(float[N] x) => (float[N] h, float[?] y, float[?] z) { h = Concat<axis=0>(x, x)
        r = Reshape(h, flat) a = Softmax(r) b = Softmax(a) z = Softmax(b) c = Softmax(x) y = Softmax(c) }"""
    dims = dims_of(check(parse(text, {"flat": np.int64([-1])})).model.graph)
    assert len({dims["a"][0], dims["c"][0], None}) == 3


def test_an_unknown_operator_keeps_its_annotation():
    model = parse("(float[N] x) => (float[N] y) <float[N] r> { r = v.Thing(x) y = Exp(r) }", domains=["v"])
    assert dims_of(rewritten(model).model.graph) == {"r": ["N"]}


@pytest.mark.parametrize("more_outputs", ["", ", float[?,2] cut"])
def test_an_axis_that_opset_10_cuts_loses_its_name(more_outputs):
    """The source hides the name behind a Reshape. With it, `t` would get a buffer of one row."""
    text = f"""(float[N,2] x) => (float[?,2] y{more_outputs})
        <int64[1] first = {{0}}, int64[1] last = {{1}}> {{
        s = Shape(x) k = Abs(s) r = Reshape(x, k) cut = Slice(r, first, last, first)
        b = Sin(cut) m = ReduceSum(b) t = Mul(x, m) y = Cos(t) }}"""
    check_plainly(parse(text, opset=10), [{"x": normal(3, 2)}])
