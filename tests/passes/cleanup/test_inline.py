import pytest

from tests.support import check, parse, rewritten

FUNCTIONS = """
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Twice <slope> (v, low) => (r) { t = local.Leak<slope: float = @slope>(v) r = Clip(t, low) }
    <domain: "local", opset_import: ["": 18]>
    Leak <slope: float = 0.25> (v) => (r) { r = LeakyRelu<alpha: float = @slope>(v) }"""
CALLS = """(float[N] x, float low) => (float[N] y) {
    a = local.Twice<slope=0.5>(x) b = local.Leak(a) y = local.Twice<slope=2.0>(b, low) }"""


def test_calls_are_inlined_with_their_attributes_defaults_and_missing_inputs():
    result = check(parse(CALLS + FUNCTIONS, domains=["local"]), only=["inline-functions"])
    assert result.ops == ["LeakyRelu", "Clip", "LeakyRelu", "LeakyRelu", "Clip"]
    assert (len(result.model.functions), [entry.domain for entry in result.model.opset_import]) == (0, [""])


def test_functions_can_be_kept():
    model = parse(CALLS + FUNCTIONS, domains=["local"])
    assert check(model, disable=["inline-functions"]).model.functions == model.functions


def test_a_function_whose_operator_means_something_else_in_the_model_stays():
    text = """(float[2,3,4] x) => (float[2,3,4] y) { y = local.Soft(x) }
        <domain: "local", opset_import: ["": 11]> Soft (v) => (r) { r = Softmax(v) }"""
    result = rewritten(parse(text, domains=["local"]))
    assert (result.ops, len(result.model.functions)) == (["Soft"], 1)
    assert "opset 11" in result.log.skips[0].reason


def test_a_function_with_a_body_called_twice():
    text = """(float[2] x, bool c) => (float[2] y) { a = local.Pick(x, c) y = local.Pick(a, c) }
        <domain: "local", opset_import: ["": 18]> Pick (v, flag) => (r) {
            r = If(flag) <then_branch = a () => (float[2] p) <float k = {2}> { p = Mul(v, k) },
                          else_branch = b () => (float[2] p) { p = Sin(v) }> }"""
    assert check(parse(text, domains=["local"]), only=["inline-functions"]).counts == {
        "If": 2,
        "Mul": 2,
        "Sin": 2,
    }


@pytest.mark.parametrize(
    ("condition", "ops"), [("yes", ["Mul", "Mul"]), ("no", ["Sin", "Sin"]), ("live", None)]
)
def test_an_if_on_a_constant_becomes_its_branch(condition, ops):
    def choice(x, y, factor):
        return f"""{y} = If({condition}) <
            then_branch = a () => (float[2] p) <float k = {{{factor}}}> {{ [same] p = Mul({x}, k) }},
            else_branch = b () => (float[2] p) {{ [same] p = Sin({x}) }}>"""

    text = f"(float[2] x, bool live) => (float[2] y) {{ {choice('x', 'u', 2)} {choice('u', 'y', 5)} }}"
    result = check(parse(text, {"yes": True, "no": False}), only=["inline-if"])
    assert result.ops == (ops or ["If", "Mul", "Sin"] * 2)


def test_a_domain_that_only_the_function_imports_moves_to_the_model():
    text = """(float[2] x) => (float[2] y) { y = local.Quick(x) }
        <domain: "local", opset_import: ["com.microsoft": 1]>
        Quick (v) => (r) { r = com.microsoft.QuickGelu(v) }"""
    result = check(parse(text, domains=["local"]))
    assert (result.ops, [e.domain for e in result.model.opset_import]) == (
        ["QuickGelu"],
        ["", "com.microsoft"],
    )
