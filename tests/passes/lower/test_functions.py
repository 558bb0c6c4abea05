import pytest

from onnxfold.errors import OptionError
from onnxfold.target import Target
from tests.support import check, normal, parse, rewritten

ON = {"enable": ["lower-functions"]}
WEIGHTS = {"g": normal(6), "b": normal(6, seed=1)}
COMPOSITES = [
    ("HardSwish(x)", 14), ("HardSwish(x)", 22), ("Mish(x)", 18), ("Celu<alpha=0.7>(x)", 12), ("Gelu(x)", 20),
    ('Gelu<approximate="tanh">(x)', 20), ("LayerNormalization(x, g, b)", 17),
    ("LayerNormalization(x, g)", 21), ("RMSNormalization(x, g)", 23),
    ("GroupNormalization<num_groups=2>(x, g, b)", 21),
    ("MeanVarianceNormalization<axes=[1,2]>(x)", 13), ("MeanVarianceNormalization<axes=[1,2]>(x)", 18),
    ("Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", 23),
]  # fmt: skip


def model_of(call, opset, shape="n,6,6"):
    return parse(f"(float[{shape}] x) => (float[{shape}] y) {{ y = {call} }}", WEIGHTS, opset=opset)


def name_in(call):
    return call.split("(")[0].split("<")[0]


@pytest.mark.parametrize(("call", "opset"), COMPOSITES)
def test_composites_are_expanded_and_not_fused_again(call, opset):
    result = check(model_of(call, opset), rtol=1e-4, **ON)
    assert name_in(call) not in result.ops, result.log.skips


@pytest.mark.parametrize("opset", [9, 13, 17, 18, 22])
@pytest.mark.parametrize(
    "call",
    [
        "Softplus(x)",
        "Softsign(x)",
        "Elu<alpha=0.3>(x)",
        "Selu(x)",
        "HardSigmoid(x)",
        "LeakyRelu(x)",
        "Relu(x)",
    ],
)
def test_a_body_serves_opsets_before_its_own(call, opset):
    result = check(model_of(call, opset), target=Target("t", denied=frozenset({name_in(call)})), **ON)
    assert name_in(call) not in result.ops, result.log.skips


def test_plain_operators_stay_unless_they_are_named():
    model = model_of("Softmax(x)", 18)
    assert check(model, **ON).ops == ["Softmax"]
    assert "Softmax" not in check(model, options={"lower-functions": {"operators": ("Softmax",)}}, **ON).ops


def test_bodies_are_expanded_in_turn():
    result = check(model_of("HardSwish(x)", 18), target=Target("t", denied=frozenset({"HardSigmoid"})), **ON)
    assert not {"HardSwish", "HardSigmoid"} & set(result.ops)


def test_an_unknown_name_is_refused():
    with pytest.raises(OptionError, match="Did you mean 'Gelu'"):
        rewritten(model_of("Relu(x)", 18), options={"lower-functions": {"operators": ("Gelou",)}}, **ON)


def test_an_older_meaning_gets_no_newer_body():
    target = Target("t", denied=frozenset({"Softmax"}))
    (skip,) = check(model_of("Softmax<axis=1>(x)", 11), target=target, **ON).log.skips
    assert skip.reason.endswith("--opset 13 would allow it")


def test_an_output_left_out_before_one_that_is_read():
    model = parse(
        '(float[n,6] x) => (float[n,6] y, float[n,1] s) { y, "", s = LayerNormalization(x, g) }', WEIGHTS
    )
    assert "LayerNormalization" not in check(model, **ON).ops
