import random

import numpy as np
import pytest

from onnxfold.errors import ModelError
from onnxfold.ir import ArrayTensor, Node, derive, dtypes
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.to_proto import model_to_proto
from tests.support import operators, parse

BRANCHY = """(float[2] x, bool c) => (float[2] y) {
    r = Relu(x)
    y = If(c) <then_branch = a () => (float[2] p) { p = Neg(r) },
               else_branch = b () => (float[2] q) { q = Abs(x) }> }"""


def test_captures_and_outputs_count_as_uses():
    graph = model_from_proto(parse(BRANCHY)).graph
    relu, branch = graph
    assert [user.op for user in relu.output.users] == ["Neg"]
    assert branch.output.is_output
    assert {value.name for value in branch.captures()} == {"r", "x"}
    graph.remove(branch)
    assert not relu.output.uses


def test_body_inputs_shadow_outer_names():
    model = model_from_proto(
        parse("""(float[2] x, int64 n) => (float[2] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] x) => (bool d, float[2] z) {
            d = Identity(c) z = Neg(x) }> }""")
    )
    assert [user.op for user in model.graph.inputs[0].users] == ["Loop"]


def test_nodes_out_of_order_are_sorted_by_what_their_bodies_read():
    proto = parse(BRANCHY)
    proto.graph.node.reverse()
    assert operators(model_to_proto(model_from_proto(proto)))[:2] == ["Relu", "If"]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Neg(ghost)", "'ghost' is read but never defined"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
    ],
)
def test_senseless_graphs_are_refused(nodes, cause):
    with pytest.raises(ModelError, match=cause):
        model_from_proto(parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))


@pytest.mark.parametrize("place", ["first", "latest", "random"])
def test_order_rises_along_the_graph_wherever_nodes_go_in(place):
    model = model_from_proto(parse(BRANCHY))
    graph, pick = model.graph, random.Random(0).choice
    nodes = list(graph)
    for _ in range(3000):
        node = Node(model.operator("Relu"), graph, [graph.inputs[0]])
        graph.insert_before({"first": nodes[1], "latest": nodes[-1], "random": pick(nodes)}[place], node)
        nodes.append(node)
    orders = [node.order for node in graph]
    assert orders == sorted(set(orders))
    assert len(orders) == graph.node_count == 3002


def test_an_operator_is_its_domain_name_and_opset():
    text = "(float[2] x) => (float[2] y) { a = other.Relu(x) b = Novel(a) y = Relu(b) }"
    assert [n.op for n in model_from_proto(parse(text, domains=["other"])).graph] == [
        "other::Relu",
        "::Novel",
        "Relu",
    ]
    assert [n.op for n in model_from_proto(parse(text, opset=999)).graph][-1] == "::Relu"


def test_attributes_fall_back_on_the_schema_of_the_models_opset():
    text = "(float[2,2] x) => (float[2,2] y) { y = Softmax(x) }"
    axes = [next(iter(model_from_proto(parse(text, opset=n)).graph)).attr("axis") for n in (12, 13)]
    assert axes == [1, -1]


def test_counts_take_a_call_as_its_function_and_leave_out_constant():
    model = parse(
        """(float[2] x) => (float[2] y) { a = local.F(x) y = local.F(a) }
        <domain: "local", opset_import: ["": 18]>
        F (v) => (r) { k = Constant<value_float=2.0>() t = Mul(v, k) r = Neg(t) }""",
        domains=["local"],
    )
    assert model_from_proto(model).operator_counts() == {"Mul": 2, "Neg": 2}


def test_summaries_see_every_element():
    array = np.ones(100_000, np.float16)
    assert ArrayTensor(array).uniform == 1
    array[-1] = np.nan
    assert (ArrayTensor(array).uniform, ArrayTensor(array).all_finite) == (None, False)


def test_a_large_derived_tensor_waits_and_a_long_recipe_is_not_repeated():
    calls = []

    def add(a, b):
        calls.append(1)
        return (a + b) / 2

    tensor = derive(dtypes.FLOAT, (9000,), add, *[ArrayTensor(np.ones(9000, np.float32))] * 2)
    assert not calls
    for _ in range(60):
        tensor = derive(dtypes.FLOAT, (9000,), add, tensor, tensor)
    assert tensor.uniform == 1
    assert len(calls) < 1000
