import onnx
import pytest

from onnxfold.analysis.inspection import inspect_model
from onnxfold.pipeline import Options
from onnxfold.settings.layers import options_from
from tests.commands import save
from tests.support import normal, parse


@pytest.fixture
def inspected(tmp_path):
    return lambda model, **options: inspect_model(save(model, tmp_path / "m.onnx"), options_from(options))


@pytest.mark.parametrize(
    ("inputs", "node", "flops"),
    [
        ("float[2,3,5] a, float[5,7] b", "MatMul(a, b)", 2 * 2 * 3 * 5 * 7),
        ("float[5,3] a, float[5,7] b", "Gemm<transA=1>(a, b)", 2 * 3 * 5 * 7),
        ("float[1,4,8,8] a, float[6,2,3,3] b", "Conv<group=2>(a, b)", 2 * (6 * 6 * 6) * (2 * 3 * 3)),
        ("float[1,4,8,8] a, float[4,5,2,2] b", "ConvTranspose(a, b)", 2 * (4 * 8 * 8) * (5 * 2 * 2)),
        ("float[2,3,5] a, float[5,7] b", 'Einsum<equation="...i,ij->...j">(a, b)', 2 * 2 * 3 * 5 * 7),
        ("float[4,2,5] a, float[1,9,5] w, float[1,9,3] r", "GRU<hidden_size=3>(a, w, r)", 2 * 8 * (45 + 27)),
        ("float[1,2,3,4] q, float[1,2,5,4] k", "Attention(q, k, k)", 2 * 2 * (2 * 3 * 5 * 4)),
        ("float[1,2,4,4] a", "MaxPool<kernel_shape=[2,2]>(a)", 2 * 3 * 3 * 4),
        ("float[3,1] a, float[5] b", "Add(a, b)", 15),
        ("float[3,5] a", "ReduceSum(a)", 15),
        ("float[3,5] a", "Transpose(a)", 0),
    ],
)
def test_flops(inspected, inputs, node, flops):
    found = inspected(parse(f"({inputs}) => (float[] y) {{ y = {node} }}", opset=23))
    assert (found["flops"], found["flops_uncounted"]) == (flops, {})


def test_dynamic_dims_count_as_one_unless_given(inspected):
    model = parse("(float[N,?,5] x) => (float[N,?,7] y) { y = MatMul(x, w) }", {"w": normal(5, 7)})
    found = inspected(model)
    assert (found["flops"], found["flops_at_size_one"]) == (70, ["N", "x[1]"])
    assert (found["parameters"], found["weight_bytes"]) == (35, {"float": 140})
    found = inspected(model, dim="N=3", target="no-rnn")
    assert (found["flops"], found["flops_at_size_one"]) == (210, ["x[1]"])
    assert found["inputs"] == [{"name": "x", "type": "float", "shape": ["N", None, 5]}]


def test_bodies_and_unknown_operators(inspected):
    model = parse(
        """(float[4] x, bool c) => (float[4] y) <int64 n = {10}> {
            a = Loop(n, c, x) <body = b (int64 i, bool k, float[4] v) => (bool k2, float[4] w) {
                k2 = Identity(k) w = Neg(x) }>
            d = If(c) <then_branch = t () => (float[4] p) { o = Exp(x) p = Exp(o) },
                       else_branch = e () => (float[4] q) { q = Abs(x) }>
            y = acme.Magic(a, d)
        }""",
        domains=["acme"],
    )
    found = inspected(model)
    assert found["flops_by_operator"] == {"Neg": 40, "Exp": 8}
    assert found["flops_uncounted"] == {"acme::Magic": 1}


def test_functions_count_as_their_bodies(inspected):
    model = parse("(float[4] x) => (float[4] y) { a = local.Twice(x) y = local.Twice(a) }", domains=["local"])
    function = '<domain: "local", opset_import: ["": 18]> Twice (v) => (w) { w = Add(v, v) }'
    model.functions.append(onnx.parser.parse_function(function))
    found = inspected(model)
    assert (found["operators"], found["flops"], found["functions"]) == ({"Add": 2}, 8, 1)


def test_containers_and_weight_files(tmp_path):
    model = parse(
        "(seq(float[2]) s, map(int64, float) m) => (float[400] y) { y = Neg(w) }", {"w": normal(400)}
    )
    path = save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    found = inspect_model(path, Options())
    assert [port["type"] for port in found["inputs"]] == ["sequence(float)", "map(int64, float)"]
    assert found["bytes"] == path.stat().st_size + 1600
