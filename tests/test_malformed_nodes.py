"""A node that breaks its schema is passed through or refused with a cause. It never ends in a traceback."""

import random

import pytest
from onnx import helper

import onnxfold
from onnxfold.errors import GateError, ModelError
from scripts.random_graphs.trial import random_model
from tests.support import all_nodes, operators, parse, rewritten

ODD_VALUES = [1, -7, 2**62, 1.5, "x", [1, 2], [-1, 2**40, 0], [0.5], ["a"]]


@pytest.mark.parametrize("wanted", [1.5, "FLOAT", [1, 2], 2**62, -1])
def test_cast_to_something_that_is_no_type_stays(wanted):
    model = parse("(float[2] x) => (float[2] y) { c = Cast<to=1>(x) y = Relu(c) }")
    model.graph.node[0].attribute[0].CopyFrom(helper.make_attribute("to", wanted))
    assert operators(onnxfold.optimize(model, verify=False).model) == ["Cast", "Relu"]


@pytest.mark.parametrize(
    "body",
    [
        "y = Reshape(x)",
        "y = Pad<pads=[0,0]>(x)",
        "y = Conv(x)",
        "y = Einsum(x, x)",
        """y = If(c) <then_branch = t () => (float[2] p, float[2] q) { p = Sin(x) q = Cos(x) },
                      else_branch = e () => (float[2] r, float[2] s) { r = Exp(x) s = Neg(x) }>""",
    ],
)
def test_no_rule_is_tried_on_a_node_that_breaks_its_schema(body):
    model = parse(f"(float[2] x, bool c) => (float[2] y) {{ {body} }}")
    assert rewritten(model).ops == operators(model)


def test_conversion_names_the_node_that_lacks_an_input():
    model = parse("(float[2] x) => (uint8[2] y) { [lone] y = QuantizeLinear(x) }", opset=19)
    with pytest.raises(GateError, match=r"QuantizeLinear node 'lone'.*do not suit its operator"):
        onnxfold.optimize(model, verify=False, opset=13)


def test_conversion_names_the_attribute_of_the_wrong_type():
    model = parse("(float[2,3] x) => (float[2] y) { y = ReduceMax<axes=[1], keepdims=[0]>(x) }", opset=13)
    with pytest.raises(GateError, match="'keepdims' has the wrong type"):
        onnxfold.optimize(model, verify=False, opset=18)


def damage(model, rng):
    nodes = list(all_nodes(model.graph))
    node = rng.choice([node for node in nodes if node.input])
    kind = rng.randrange(5)
    if kind == 0:
        del node.input[-1]
    elif kind == 1:
        node.input[rng.randrange(len(node.input))] = ""
    elif kind == 2:
        node.op_type = rng.choice(nodes).op_type
    elif node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.CopyFrom(helper.make_attribute(attribute.name, rng.choice(ODD_VALUES)))


@pytest.mark.parametrize("seed", range(150))
def test_damaged_graph_keeps_its_outputs_or_is_refused(seed):
    rng = random.Random(seed)
    model, _ = random_model(seed)
    for _ in range(3):
        damage(model, rng)
    try:
        result = onnxfold.optimize(model, verify=False, opset=rng.choice([None, 11, 23])).model
    except (GateError, ModelError) as error:
        assert "\n" not in str(error)
    else:
        assert [info.name for info in result.graph.output] == [info.name for info in model.graph.output]
