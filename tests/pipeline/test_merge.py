import numpy as np
import onnx
import pytest
from onnx import parser

import onnxfold
from onnxfold.passes.edit import merge
from tests.commands import cli, files_under, save
from tests.support import assert_same, normal, parse, run

X = normal(3, 4)


def layer(seed, last="Relu", **versions):
    text = f"(float[N,4] x) => (float[N,4] y) {{ t = MatMul(x, w) y = {last}(t) }}"
    model = parse(text, {"w": normal(4, 4, seed=seed)}, **versions)
    model.graph.node[0].name = "product"
    return model


def merged(first, second, **options):
    result = onnxfold.merge(first, second, **{"verify": False} | options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def names(model):
    return [[info.name for info in infos] for infos in (model.graph.input, model.graph.output)]


def in_turn(first, second, x=X):
    return run(second, {"x": run(first, {"x": x})[0]})


def with_function(op, opset):
    return parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": {opset}, "own": 1]>
        g (float[N,4] x) => (float[N,4] y) {{ t = own.F(x) s = ReduceSum<keepdims=0>(t) c = Cast<to=9>(s)
            y = If(c) <then_branch = a () => (float[N,4] p) {{ u = Neg(t) p = Exp(u) }},
                       else_branch = b () => (float[N,4] q) {{ q = Abs(t) }}> }}
        <domain: "own", opset_import: ["": {opset}]> F (a) => (b) {{ b = {op}(a) }}"""
    )


def old_model():
    """Before IR 4 the weights are inputs too, and before opset 13 Softmax flattens."""
    text = """(float[N,4] x, float[2,1,4] w) => (float[N,4] y) {
        t = Mul(x, w) s = Softmax<axis=0>(t) y = ReduceSum<axes=[0], keepdims=0>(s) }"""
    return parse(text, {"w": normal(2, 1, 4)}, opset=8, ir=3)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (old_model(), layer(1, "Gelu", opset=20)),
        (layer(1, "Gelu", opset=20), old_model()),
        (with_function("Tanh", 13), with_function("Sigmoid", 18)),
    ],
)
def test_versions_functions_and_names_may_all_clash(first, second):
    result = merged(first, second, connect={"y": "x"}, verify=True, strict=True)
    assert names(result.model) == [["x"], ["y"]]
    assert any("run in turn" in line for line in result.report["models"][0]["check"]["covered"])
    assert_same(in_turn(first, second), run(result.model, {"x": X}))


def test_the_whole_is_optimized():
    result = merged(layer(0, "Identity"), layer(1))
    assert [node.op_type for node in result.model.graph.node] == ["MatMul", "Relu"]


TWO = "(float[N,4] x, float[N,4] mask) => (float[N,4] y, float[N,4] z) {{ y = {}(x, mask) z = Neg(x) }}"


def test_what_is_not_connected_stays_apart():
    result = merged(
        parse(TWO.format("Add")), parse(TWO.format("Mul")), connect="y=x", verify=True, strict=True
    )
    assert names(result.model) == [["x", "mask", "mask_2"], ["z", "y", "z_2"]]
    assert "--connect mask=mask shares it" in result.report["models"][0]["warnings"][0]
    a, b = normal(3, 4, seed=1), normal(3, 4, seed=2)
    assert_same([-X, (X + a) * b, -(X + a)], run(result.model, {"x": X, "mask": a, "mask_2": b}))


@pytest.mark.parametrize(("connect", "want"), [("y=x,mask=mask", 2 * X * X), ("y=x,y=mask", 4 * X * X)])
def test_an_input_can_be_shared_and_an_output_read_twice(connect, want):
    result = merged(parse(TWO.format("Add")), parse(TWO.format("Mul")), connect=connect)
    assert_same(want, run(result.model, {"x": X, "mask": X})[1])


def test_an_input_that_the_second_model_returns_and_one_with_a_default():
    second = parse(
        "(float[N,4] p, float[1] d) => (float[N,4] p, float[N,4] y) <float[1] d = {2}> { y = Mul(p, d) }"
    )
    result = merged(layer(0), second, verify=True, strict=True)
    (y,) = run(layer(0), {"x": X})
    assert_same([y, 3 * y], run(result.model, {"x": X, "d": np.float32([3])}))


def test_a_dim_that_the_second_model_fixes_is_fixed_and_names_keep_one_meaning():
    first = parse("(float[B,N] x) => (float[B,M] y) { y = Concat<axis=1>(x, x) }")
    second = parse("(float[2,N] x, float[M] k) => (float[2,N] y, float[M] z) { y = Neg(x) z = Neg(k) }")
    graph = merged(first, second, connect="y=x").model.graph
    assert [onnx.helper.printable_value_info(info) for info in (*graph.input, *graph.output)] == [
        "%x[FLOAT, 2xN]", "%k[FLOAT, M_2]", "%y[FLOAT, 2xM]", "%z[FLOAT, M_2]",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "edits",
    [
        {"outputs": "t_2,y", "input_type": "x:float16", "rename": "y=out"},
        {"inputs": "t"},
        {"input_shape": "x:5,4", "output_type": "y:float64"},
    ],
)
def test_edits_apply_to_the_whole(edits):
    first = parse("(float[1,4] x) => (float[1,4] y) { t = Abs(x) y = Sqrt(t) }")
    result = merged(first, layer(1), verify=True, strict=True, **edits)
    assert any("run in turn" in line for line in result.report["models"][0]["check"]["covered"])


def test_the_check_does_not_trust_the_merge(monkeypatch):
    join = merge._join

    def wrongly(first, *rest):
        join(first, *rest)
        next(node for node in first.graph if node.op == "Relu").set_operator(first.operator("Abs"))

    monkeypatch.setattr(merge, "_join", wrongly)
    with pytest.raises(onnxfold.MismatchError, match="against the two models run in turn"):
        onnxfold.merge(layer(0), layer(1), only="none")


def vendor(version):
    model = parse("(float[N,4] x) => (float[N,4] y) { y = acme.Magic(x) }", domains=["acme"])
    model.opset_import[1].version = version
    return model


@pytest.mark.parametrize(
    ("second", "connect", "words"),
    [
        (layer(1), "z=x", "first model has no output or input 'z'"),
        (layer(1), "y=w", "second model has no input 'w'"),
        (layer(1), "y=x,x=x", "fed twice"),
        (layer(1), "y", "expected NAME=NAME"),
        (parse(TWO.format("Add")), (), "--connect OUTPUT=INPUT is needed"),
        (
            parse("(int64[N,4] x) => (int64[N,4] y) { y = Neg(x) }"),
            (),
            r"float\[\?, 4\], and 'x' takes int64",
        ),
        (parse("(float[N,5] x) => (float[N,5] y) { y = Neg(x) }"), (), r"takes float\[\?, 5\]"),
        (vendor(2), (), "Magic 'Magic -> y' is not known to mean the same at 2"),
    ],
)
def test_what_cannot_be_merged_is_refused(second, connect, words):
    with pytest.raises(onnxfold.OptionError, match=words):
        onnxfold.merge(vendor(1), second, connect=connect)


def test_the_command_reads_two_weight_files_of_one_name_and_replaces_no_source(tmp_path):
    def wide(seed):
        text = "(float[N,32] x) => (float[N,32] y) { t = MatMul(x, w) y = Tanh(t) }"
        return parse(text, {"w": normal(32, 32, seed=seed) / 6})

    a, b = (save(wide(n), tmp_path / f"{n}/m.onnx", save_as_external_data=True, location="w") for n in (0, 1))
    before = files_under(tmp_path)
    for output in (a, b.parent / "w"):
        assert cli("merge", a, b, "-o", output).status == 2
    assert (cli("merge", a, b).status, files_under(tmp_path)) == (2, before)
    ran = cli("merge", a, b, "-o", tmp_path / "c.onnx", "--connect", "y=x", "--strict")
    assert ran.status == 0, ran.err
    assert (tmp_path / "c.onnx.data").exists()
    x = normal(2, 32)
    assert_same(in_turn(wide(0), wide(1), x), run(str(tmp_path / "c.onnx"), {"x": x}))
