import pytest

from onnxfold.ir import Node
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.verification.inputs.conditions import Conditions
from tests.support import parse
from tests.verification.helpers import status, verdict


def guarded(condition, op="Neg", inputs=""):
    return parse(f"""(float[B, N] x {inputs}) => (float[B, N] y)
        <float level = {{20}}, int64 size = {{77}}, int64 one = {{1}}> {{
        {condition}
        y = If(c) <then_branch = t () => (float[B, N] a) {{ a = {op}(x) }},
                   else_branch = e () => (float[B, N] b) {{ b = Sin(x) }}> }}""")


@pytest.mark.parametrize(
    ("condition", "inputs"),
    [
        ("c = And(p, q)", ", bool p, bool q"),
        ("m = ReduceMean<keepdims = 0>(x)  c = Greater(m, level)", ""),
        ("s = Shape(x)  n = Gather(s, one)  c = Equal(n, size)", ""),
        ("s = Shape(x)  n = Gather(s, one)  c = Greater(n, size)", ""),
        ("c = OptionalHasElement(o)", ", optional(float[1]) o"),
    ],
)
def test_inputs_are_found_for_both_branches(condition, inputs):
    source = guarded(condition, inputs=inputs)
    assert "2 of 2 If branches" in verdict(source).covered
    assert status(source, guarded(condition, "Abs", inputs)) == "mismatch"


def test_a_branch_that_nothing_reaches_is_reported():
    result = verdict(guarded("c = Equal(one, size)"))
    assert result.status == "verified"
    assert result.not_covered == ("the then branch of If 'y' was never taken",)


def test_a_condition_is_varied_by_its_inputs_and_the_nearest_numbers():
    graph = model_from_proto(
        parse("""(float[N] x, float k, float unused) => (bool c) <float a = {2}, float b = {3}, float d = {5},
            float e = {7}, float f = {11}> {
            hidden = Sub(x, f)  n = Size(hidden)  m = Cast<to = 1>(n)  far = Sub(k, a)  p = Sub(far, b)
            q = Sub(p, d)  r = Sub(m, e)  c = Less(q, r) }""")
    ).graph
    causes = Conditions(graph.inputs).causes_of(graph.outputs[0])
    assert (causes.by_value, causes.by_shape, list(causes.numbers)) == (0b010, 0b001, [5, 7, 3])


def test_a_chain_of_ifs_is_followed_back_once(monkeypatch):
    steps = " ".join(
        f"""n{i} = Size(x{i})  c{i} = Less(n{i}, zero)  x{i + 1} = If(c{i}) <
            then_branch = t () => (float[N] a{i}) {{ a{i} = Neg(x{i}) }},
            else_branch = e () => (float[N] b{i}) {{ b{i} = Sin(x{i}) }}>"""
        for i in range(40)
    )
    calls, captures = [], Node.captures
    monkeypatch.setattr(Node, "captures", lambda node: calls.append(node) or captures(node))
    found = verdict(parse(f"(float[N] x0) => (float[N] x40) <int64 zero = {{0}}> {{ {steps} }}"))
    assert "40 of 80 If branches" in found.covered and len(calls) < 10 * 40


def nested(op):
    return parse(f"""(float[3] x, int64 k, int64 m) => (float[3] y) <int64 a = {{7}}, int64 b = {{9}}> {{
        outer = Equal(k, a)
        y = If(outer) <then_branch = t () => (float[3] u) {{ u = Sin(x) }},
                       else_branch = e () => (float[3] v) {{
            inner = Equal(m, b)
            v = If(inner) <then_branch = t2 () => (float[3] p) {{ p = Cos(x) }},
                           else_branch = e2 () => (float[3] q) {{ deep = {op}(x)  q = Tan(deep) }}> }}> }}""")


def test_a_branch_within_a_branch():
    assert "4 of 4 If branches" in verdict(nested("Neg")).covered
    assert verdict(nested("Neg"), nested("Abs")).first_difference == "deep"


def test_branches_in_a_loop_are_counted():
    model = parse("""(float[3] x) => (float[3] y) <int64 n = {4}, int64 two = {2}> {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[3] v) => (bool on, float[3] w) {
            on = Identity(go)  early = Less(i, two)
            w = If(early) <then_branch = t () => (float[3] p) { p = Cos(v) },
                           else_branch = e () => (float[3] q) { q = Sin(v) }> }> }""")
    assert "2 of 2 If branches" in verdict(model).covered
