"""What an operator outside the standard may rely on in its body."""

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from tests.support import all_nodes, assert_same, normal, parse, rewritten, run


def interface(body):
    return [*body.input, *body.output]


def reads_outer_values(body):
    own = {item.name for item in [*body.input, *body.initializer]}
    own.update(name for node in all_nodes(body) for name in node.output)
    return not all(name in own for node in all_nodes(body) for name in node.input)


def test_a_search_still_finds_its_inputs_and_outputs():
    text = """(int32[N,T] input_ids) => (int32[N,?] logits) <int32[1] longest = {6}> {
        logits = com.microsoft.GreedySearch<eos_token_id=3, pad_token_id=3, model_type=0, decoder=step
            (int32[b,s] input_ids, int32[b,s] position_ids, int32[b,t] attention_mask,
             float[2,b,1,p,2] past_0)
            => (float[b,s,4] logits, float[2,b,1,q,2] present_0) {
            rows = Gather(table, input_ids) logits = Identity(rows) present_0 = Identity(past_0) }>
            (input_ids, longest) }"""
    model = parse(text, domains=["com.microsoft"])
    table = numpy_helper.from_array(normal(4, 4) - np.float32([0, 0, 0, 20]), "table")
    model.graph.node[0].attribute[-1].g.initializer.append(table)
    result, feed = rewritten(model), {"input_ids": np.int32([[1, 2]])}
    assert result.ops == ["GreedySearch", "Gather", "Identity"]
    assert_same(run(model, feed), run(result.model, feed))


def test_a_closed_body_stays_closed():
    text = """(float[N] x) => (float[N] y, float[?] o) <float k = {2}, int64[1] n = {100000}> {
        m = Mul(x, k) o = ConstantOfShape(n)
        y = v.Run<body = b (float[N] x) => (float[N] m, float[?] o, float k)
            <float two = {2}, int64[1] count = {100000}> {
            m = Pow(x, two) o = ConstantOfShape(count) k = Identity(two) }>(m) }"""
    model = parse(text, domains=["v"])
    before, after = (each.graph.node[-1].attribute[0].g for each in (model, rewritten(model).model))
    assert interface(after) == interface(before)
    assert not reads_outer_values(after)


def test_a_list_of_bodies_moves_out_of_a_branch():
    text = """(float[N] x) => (float[N] y) <bool c = {1}> {
        y = If(c) <then_branch = t () => (float[N] p) { e = Exp(x) p = v.Pick(x) },
                   else_branch = f () => (float[N] q) { q = Neg(x) }> }"""
    model = parse(text, domains=["v"])
    body = parse("(float[N] x) => (float[N] y) { y = Add(x, e) }").graph
    model.graph.node[0].attribute[0].g.node[1].attribute.append(helper.make_attribute("cases", [body, body]))
    exp, pick = rewritten(model).model.graph.node
    assert pick.attribute[0].type == AttributeProto.GRAPHS
    for case in pick.attribute[0].graphs:
        assert interface(case) == interface(body)
        assert case.node[0].input == ["x", exp.output[0]]
