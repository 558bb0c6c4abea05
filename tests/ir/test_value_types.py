"""The `value_info` of a rewritten model."""

import onnx

from tests.support import check, make_feed, normal, parse, rewritten


def dims_of(graph):
    return {
        info.name: [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in graph.value_info
    }


def test_one_name_stands_for_one_dim():
    model = parse("""(float[N,4] a, float[N,4] b) => (float[?,4] y) {
        p = Exp(a) q = Sin(p) r = Cos(b) y = Concat<axis=0>(q, r) }""")
    feed = {"a": normal(2, 4), "b": normal(3, 4)}
    dims = dims_of(check(model, feeds=[feed]).model.graph)
    assert dims["p"] == dims["q"] == ["unk__N", 4]
    assert dims["r"][0] not in ("N", "unk__N")


def test_made_up_names_avoid_the_models_own():
    model = parse("(float[unk__0,?] x) => (float[unk__1,?] y) { t = Transpose(x) e = Exp(t) y = Erf(e) }")
    names = {dim for dims in dims_of(rewritten(model).model.graph).values() for dim in dims}
    assert len(names) == 2
    assert names.isdisjoint({"unk__0", "unk__1"})


def test_a_body_uses_the_same_names():
    model = parse("""(float[N,T] x, bool c) => (float[?,?] y) { e = Exp(x)
        y = If(c) <then_branch = t () => (float[?,?] p) { s = Sin(e) p = Erf(s) },
                   else_branch = f () => (float[?,?] q) { q = Cos(e) }> }""")
    graph = check(model).model.graph
    assert dims_of(onnx.helper.get_node_attr_value(graph.node[-1], "then_branch"))["s"] == dims_of(graph)["e"]


def test_stale_annotations_give_way():
    model = parse("(float[N,4] x) => (float[N,4] y) <float[2,4] r> { r = Exp(x) y = Sin(r) }")
    assert dims_of(rewritten(model).model.graph) == {"r": ["unk__N", 4]}


def test_no_shape_exposes_a_wrongly_declared_output():
    model = parse("""(float[N,4] x, int64[2] given) => (float[N,3,1] y) {
        r = Reshape(x, given) e = Exp(r) y = Sin(e) }""")
    result = rewritten(model).model
    assert result.graph.output == model.graph.output
    assert not any(info.type.tensor_type.HasField("shape") for info in result.graph.value_info)


def test_an_unknown_operator_keeps_its_annotation():
    model = parse("(float[N] x) => (float[N] y) <float[N] r> { r = v.Thing(x) y = Exp(r) }", domains=["v"])
    assert dims_of(rewritten(model).model.graph) == {"r": ["N"]}


def test_the_two_sides_of_a_residual_add_have_different_names():
    text = """(float[N,T,4] x) => (float[N,T,4] y) {
        e = Exp(x) s = Sin(e) a = Add(e, s) y = LayerNormalization(a, g) }"""
    model = parse(text, {"g": normal(4)})
    dims = dims_of(check(model, feeds=[make_feed(model)]).model.graph)
    assert dims["e"] == dims["a"] != dims["s"]
