import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.errors import GateError
from onnxfold.infer import Inference
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.target import load_target
from tests.support import assert_same, make_feed, normal, operators, parse, run


@pytest.fixture
def target(tmp_path):
    def write(text):
        path = tmp_path / "dev.toml"
        path.write_text(f"version = 1\n{text}")
        return str(path)

    return write


def reasons(model, path):
    ir = model_from_proto(model)
    Inference(ir).infer_all()
    return [violation.reason for violation in load_target(path).violations(ir)]


CONV = parse(
    """(float[1,2,8,8] x) => (float[1,27] y)
    { c = Conv<kernel_shape=[3,3], strides=[2,2]>(x, w)  y = Reshape(c, shape) }""",
    {"w": normal(3, 2, 3, 3), "shape": np.array([1, 27])},
)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('allow = ["Conv", "Reshape"]', None),
        ('allow = ["Reshape"]\n[operators.Conv]', None),
        ('allow = ["Conv"]', "dev lacks Reshape"),
        ('types = ["float"]', None),
        (
            '[operators.Conv]\ntypes = ["float16"]',
            "dev lacks Conv with an input of type float (allowed: float16)",
        ),
        (
            'types = ["int8"]\n[operators.Conv]\ntypes = "float"',
            "dev lacks Reshape with an input of type float (allowed: int8)",
        ),
        ("max_rank = 4", None),
        ("[operators.Conv]\nrank = [3, 5]", "dev lacks Conv with an input of rank 4 (allowed: 3 or 5)"),
        ("[operators.Conv.attributes]\nstrides = [1, 2]\nkernel_shape = [[1, 1], [3, 3]]\npads = []", None),
        (
            "[operators.Conv.attributes]\nstrides = {max = 1}",
            "dev lacks Conv with strides = [2, 2] (allowed: at most 1)",
        ),
        ("[operators.Conv.attributes]\nstrides = []", "dev lacks Conv with strides = [2, 2] (allowed: none)"),
        (
            "[operators.Conv.attributes]\ngroup = {min = 2}",
            "dev lacks Conv with group = 1 (allowed: at least 2)",
        ),
        ("[operators.Conv.inputs]\nW.constant = true\nB = {constant = true, rank = 1}", None),
        ("[operators.Conv.inputs]\n0.constant = true", "dev lacks Conv with input 0 not constant"),
        ("[operators.Conv.inputs]\nB.given = true", "dev lacks Conv with input B left out"),
        ("max_opset = 18\nstatic_shapes = true", None),
        ("max_opset = 17", "the model has opset 18, and dev takes at most 17"),
    ],
)
def test_conditions(target, text, reason):
    assert reasons(CONV, target(text)) == ([reason] if reason else [])


def test_static_shapes_blame_the_input_or_the_first_node(target):
    text = "(float[{}] x) => (int64[?,?] y) {{ a = NonZero(x)  y = Neg(a) }}"
    path = target("static_shapes = true")
    assert ["--input-shape" in reason for reason in reasons(parse(text.format("n")), path)] == [True]
    assert ["this result" in reason for reason in reasons(parse(text.format(3)), path)] == [True]


def test_looks_into_bodies_and_local_functions(target):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[2] x, bool go) => (float[2] y) { y = If(go) <
            then_branch = a () => (float[2] p) { p = Erf(x) },
            else_branch = b () => (float[2] q) { q = local.f(x) }> }
        <domain: "local", opset_import: ["": 18]> f (u) => (v) { v = Erf(u) }"""
    )
    found = reasons(model, target('deny = ["Erf"]'))
    assert sorted(found) == ["dev lacks Erf", "dev lacks Erf, in the function's body"]


def optimized(model, path, **options):
    result = onnxfold.optimize(model, target=path, verify=False, debug=True, **options).model
    feed = make_feed(result)
    assert_same(run(model, feed), run(result, feed), rtol=1e-4)
    return result


def test_lowers_only_the_nodes_that_the_target_lacks(target):
    model = parse(
        """(float[3,1,2] x) => (float[1,1,2] a, float[1,1,2] b)
        { p, a = GRU<hidden_size=2>(x, w, r)  q, b = GRU<hidden_size=2, direction="reverse">(x, w, r) }""",
        {"w": normal(1, 6, 2), "r": normal(1, 6, 2, seed=1)},
    )
    result = optimized(model, target('[operators.GRU]\nattributes.direction = "forward"'))
    assert [node.output[1] for node in result.graph.node if node.op_type == "GRU"] == ["a"]


@pytest.mark.parametrize(
    ("text", "ops"),
    [
        ("", {"BatchNormalization"}),
        ('deny = ["BatchNormalization"]', {"Mul", "Add"}),
        ('deny = ["BatchNormalization", "Mul"]', {"Conv"}),
        ('deny = ["BatchNormalization"]\nprefer = "batchnorm-to-conv"', {"Conv"}),
        ("[operators.BatchNormalization]\nrank = [4, 5]", {"BatchNormalization", "view"}),
    ],
)
def test_chooses_the_lowering_of_batchnorm(target, text, ops):
    model = parse(
        "(float[n,3,5] x) => (float[n,3,5] y) { y = BatchNormalization(x, g, b, b, g) }",
        {"g": np.abs(normal(3)), "b": normal(3, seed=1)},
    )
    found = {
        "view" if op in ("Squeeze", "Unsqueeze", "Reshape") else op
        for op in operators(optimized(model, target(text)))
    }
    assert found == ops | ({"view"} if "Conv" in ops else set())


def test_makes_no_fusion_that_the_target_lacks(target):
    text = "(float[n] x) => (float[n] y) { s = HardSigmoid<alpha=0.16666667, beta=0.5>(x)  y = Mul(x, s) }"
    assert operators(optimized(parse(text), target(""))) == ["HardSwish"]
    assert operators(optimized(parse(text), target('deny = ["HardSwish"]'))) == ["HardSigmoid", "Mul"]


def test_gemm_becomes_matmul_where_that_is_allowed(target):
    model = parse(
        "(float[3,n] x) => (float[n,4] y) { y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, b) }",
        {"w": normal(4, 3), "b": normal(4)},
    )
    assert operators(optimized(model, target('deny = ["Gemm"]'))) == ["Transpose", "MatMul", "Add"]


def test_a_transformer_block_fits_the_conv_npu():
    model = parse(
        """(float[n,5,4] x) => (float[n,5,4] y) {
            a = LayerNormalization(x, g, g)  b = MatMul(a, w)  c = Gelu(b)  d = MatMul(c, w)
            t = Transpose<perm=[0,2,1]>(d)  e = MatMul(d, t)  f = Softmax(e)  y = MatMul(f, x) }""",
        {"g": normal(4), "w": normal(4, 4)},
        opset=20,
    )
    result = optimized(model, "conv-npu", dim={"n": 2})
    assert result.opset_import[0].version == 17
    assert [operators(result).count(op) for op in ("Conv", "MatMul")] == [2, 2]


def test_a_float16_device_needs_the_conversion_and_no_lowering(target):
    model = parse(
        "(float[n,4] x) => (float[n,4] y) { a = MatMul(x, w)  y = HardSwish(a) }", {"w": normal(4, 4)}
    )
    path = target(
        """types = "float16"
        operators.HardSwish.types = "float16"
        operators.Cast.types = ["float", "float16"]"""
    )
    with pytest.raises(GateError, match="--fp16"):
        onnxfold.optimize(model, target=path, verify=False)
    result = onnxfold.optimize(model, target=path, fp16=True, verify=False).model
    assert operators(result) == ["Cast", "MatMul", "HardSwish", "Cast"]


def test_a_rank_that_no_operator_takes_is_reported_on_the_source_node(target):
    model = parse("(float[2,2,2] x) => (float[2,2,2] y) { y = Mish(x) }")
    with pytest.raises(GateError, match=r"lacks Mish with an input of rank 3 \(allowed: at most 2\)"):
        onnxfold.optimize(model, target=target("max_rank = 2"), verify=False)


def test_what_remains_fails_the_gate_and_writes_nothing(target, tmp_path):
    model = parse("(float[n] x) => (float[n] y) { y = Sin(x) }")
    model.graph.node[0].name = "the_sine"
    with pytest.raises(GateError, match=r"(?s)the_sine.*dev lacks Sin") as caught:
        onnxfold.optimize(model, tmp_path / "out.onnx", target=target('deny = ["Sin"]'), verify=False)
    assert caught.value.exit_status == 4
    assert not (tmp_path / "out.onnx").exists()
