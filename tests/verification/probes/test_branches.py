import pytest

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
