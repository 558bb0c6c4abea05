import numpy as np
import pytest

from onnxfold.errors import OptionError
from onnxfold.target import Target
from tests.support import check, make_feed, normal, parse, rewritten, run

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


def without(op):
    return {"target": Target("t", denied=frozenset({op})), **ON}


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
    result = check(model_of(call, opset), **without(name_in(call)))
    assert name_in(call) not in result.ops, result.log.skips


def test_plain_operators_stay_unless_they_are_named():
    model = model_of("Softmax(x)", 18)
    assert check(model, **ON).ops == ["Softmax"]
    assert "Softmax" not in check(model, options={"lower-functions": {"operators": ("Softmax",)}}, **ON).ops


def test_bodies_are_expanded_in_turn():
    result = check(model_of("HardSwish(x)", 18), **without("HardSigmoid"))
    assert not {"HardSwish", "HardSigmoid"} & set(result.ops)


def test_an_unknown_name_is_refused():
    with pytest.raises(OptionError, match="Did you mean 'Gelu'"):
        rewritten(model_of("Relu(x)", 18), options={"lower-functions": {"operators": ("Gelou",)}}, **ON)


def test_an_older_meaning_gets_no_newer_body():
    (skip,) = check(model_of("Softmax<axis=1>(x)", 11), **without("Softmax")).log.skips
    assert skip.reason.endswith("--opset 13 would allow it")


def test_an_output_left_out_before_one_that_is_read():
    model = parse(
        '(float[n,6] x) => (float[n,6] y, float[n,1] s) { y, "", s = LayerNormalization(x, g) }', WEIGHTS
    )
    assert "LayerNormalization" not in check(model, **ON).ops


@pytest.mark.parametrize(("axis", "scale"), [(1, (2,)), (1, (2, 1, 2)), (-1, (2, 1, 2))])
def test_layer_normalization_broadcasts_its_scale(axis, scale):
    text = f"(float[2,2,2] x) => (float[2,2,2] y) {{ y = LayerNormalization<axis={axis}>(x, w) }}"
    result = rewritten(parse(text, {"w": normal(*scale)}), **ON)
    x, axes = normal(2, 2, 2), tuple(range(axis % 3, 3))
    want = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5) * normal(*scale)
    assert "LayerNormalization" not in result.ops
    np.testing.assert_allclose(run(result.model, {"x": x})[0], want, rtol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        "LayerNormalization<axis=1>(x, one)",
        "GroupNormalization<num_groups=1>(x, one, zero)",
        "MeanVarianceNormalization<axes=[1,2]>(x)",
    ],
)
def test_normalizations_hold_far_from_zero(call):
    weights = {"one": np.float32([1]), "zero": np.float32([0])}
    model = parse(f"(float[1,1,4] x) => (float[1,1,4] y) {{ y = {call} }}", weights, opset=21)
    result = rewritten(model, **ON)
    (y,) = run(result.model, {"x": np.float32([[[9999, 10001, 9999, 10001]]])})
    assert name_in(call) not in result.ops
    np.testing.assert_allclose(y.ravel(), [-1, 1, -1, 1], rtol=1e-4)


def test_layer_normalization_takes_an_empty_sequence():
    result = rewritten(model_of("LayerNormalization(x, g)", 17, "n,s,6"), **ON)
    assert run(result.model, make_feed(result.model, n=2, s=0))[0].shape == (2, 0, 6)


@pytest.mark.parametrize("opset", [9, 13, 17])
@pytest.mark.parametrize(
    ("call", "shape", "want"),
    [
        ("Softplus(x)", "3,2", [0, 800, 0, 0, np.inf, np.log(2)]),
        ("ReduceLogSumExp<axes=[1]>(x)", "3,1", [800, -np.inf, np.inf]),
        ("ReduceLogSumExp<axes=[1], keepdims=0>(x)", "3", [800, -np.inf, np.inf]),
    ],
)
def test_exponentials_do_not_overflow(call, shape, want, opset):
    model = parse(f"(float[3,2] x) => (float[{shape}] y) {{ y = {call} }}", opset=opset)
    result = check(model, **without(name_in(call)))
    (y,) = run(result.model, {"x": np.float32([[-300, 800], [-np.inf, -np.inf], [np.inf, 0]])})
    assert name_in(call) not in result.ops
    np.testing.assert_allclose(y.ravel(), want, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "op", "reason"),
    [
        ("(float[3] x) => (float[3] y) { y = Celu<alpha=-2.0>(x) }", "Celu", "positive alpha"),
        ("(int32[3] x) => (int32[3] y) { y = Shrink<lambd=1.5>(x) }", "Shrink", "rounds its attributes"),
        ("(int64 a, int64 b) => (int64[?] y) { y = Range(a, b, a) }", "Range", "counts the elements"),
        ("(double[3] x) => (double[1] y) { y = ReduceL2(x) }", "ReduceL2", "root in float32"),
    ],
)
def test_a_body_that_gives_other_values_is_not_used(text, op, reason):
    result = rewritten(parse(text), **without(op))
    assert result.ops == [op] and reason in result.log.skips[0].reason


def test_a_body_that_broadcasts_in_max_is_not_used_at_opset_7():
    assert "Max" not in check(model_of("Relu(x)", 7), **without("Relu")).ops
