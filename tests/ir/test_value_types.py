"""The `value_info` of a rewritten model."""

import onnx

from tests.support import check, normal, parse, rewritten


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


def test_no_shape_exposes_a_wrongly_declared_output():
    model = parse("""(float[N,4] x, int64[2] given) => (float[N,3,1] y) {
        r = Reshape(x, given) e = Exp(r) y = Sin(e) }""")
    result = rewritten(model).model
    assert result.graph.output == model.graph.output
    assert not any(info.type.tensor_type.HasField("shape") for info in result.graph.value_info)


def test_an_unknown_operator_keeps_its_annotation():
    model = parse("(float[N] x) => (float[N] y) <float[N] r> { r = v.Thing(x) y = Exp(r) }", domains=["v"])
    assert dims_of(rewritten(model).model.graph) == {"r": ["N"]}
