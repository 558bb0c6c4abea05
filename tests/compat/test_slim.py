import numpy as np
import onnx
import pytest

from onnxfold import MismatchError, OptionError, UnverifiedError
from onnxfold.compat import like_onnxslim, slim
from onnxfold.passes.edit import interface
from tests.commands import MODELS, small_model, unrunnable_model
from tests.support import assert_same, normal, operators, parse, run

CHAIN = "(float[N,32] x) => (float[N,32] y) { a = MatMul(x, w) b = Tanh(a) y = Neg(b) }"
WEIGHTS = {"w": normal(32, 32) / 8}


@pytest.fixture
def unchecked(monkeypatch):
    optimize = like_onnxslim.optimize
    monkeypatch.setattr(
        like_onnxslim, "optimize", lambda *given, **named: optimize(*given, **named | {"verify": False})
    )


def test_the_call_of_ultralytics():
    model = slim(onnx.load(MODELS / "cnn_batchnorm.onnx"))
    model.metadata_props.add(key="stride", value="32")
    onnx.checker.check_model(model, full_check=True)
    assert "BatchNormalization" not in operators(model)


def test_with_an_output_it_writes_and_returns_nothing(unchecked, tmp_path):
    path = tmp_path / "o.onnx"
    assert slim(parse(CHAIN, WEIGHTS), str(path), input_shapes=["x:3,32"], save_as_external_data=True) is None
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    assert (tmp_path / "o.onnx.data").exists()


def test_cutting(unchecked):
    assert operators(slim(parse(CHAIN, WEIGHTS), inputs=["a:fp32"], outputs=["b"], dtype="fp32")) == ["Tanh"]


def test_fp16_converts_the_interface_too():
    source, x = parse(CHAIN, WEIGHTS), normal(2, 32, dtype=np.float16)
    model = slim(source, dtype="fp16")
    onnx.checker.check_model(model, full_check=True)
    assert operators(model) == ["MatMul", "Tanh", "Neg"]
    (expected,) = run(source, {"x": x.astype(np.float32)})
    assert_same([expected.astype(np.float16)], run(model, {"x": x}))


def test_the_types_of_the_interface_are_checked_too(monkeypatch):
    convert = interface.convert_ports

    def with_a_shift(context, ports):
        convert(context, ports._replace(inputs={"x": ports.inputs["x"]._replace(mean=(1,))}))

    monkeypatch.setattr(interface, "convert_ports", with_a_shift)
    with pytest.raises(MismatchError):
        slim(parse(CHAIN, WEIGHTS), dtype="fp16")


def test_fp16_with_a_cut_a_default_and_an_input_that_is_an_output(unchecked):
    source = parse(
        """(float[2] x, float[2] d, int64[2] i) => (float[2] x, float[2] y, int64[2] j)
        <float[2] d = {1, 2}> { a = Add(x, d) y = Neg(a) j = Neg(i) }"""
    )
    for cut, types in (({}, [10, 7, 10, 10, 7]), ({"inputs": ["a"], "outputs": ["y"]}, [10, 10])):
        graph = slim(source, dtype="fp16", **cut).graph
        assert [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)] == types


def test_model_check_demands_a_check():
    with pytest.raises(UnverifiedError):
        slim(unrunnable_model(), model_check=True)


def test_check_inputs_are_shapes_or_files(tmp_path):
    np.save(tmp_path / "x.npy", [1, 2])
    options = like_onnxslim._check_inputs([f"x:0:{tmp_path / 'x.npy'}", "y:1,2"])
    assert (options["data"]["x:0"].tolist(), options["test_shape"]) == ([1, 2], ["y:1,2"])


def test_skipping_gemm_leaves_matmul(unchecked):
    source = parse(
        "(float[N,32] x) => (float[N,32] y) { a = MatMul(x, w) y = Add(a, b) }", WEIGHTS | {"b": normal(32)}
    )
    assert operators(slim(source)) == ["Gemm"]
    assert operators(slim(source, skip_fusion_patterns=["FusionGemm"])) == ["MatMul", "Add"]


def test_what_steers_only_onnxslim_changes_nothing(unchecked):
    machinery = {"no_shape_infer": True, "verbose": True, "inspect": True, "save_as_external_data": True}
    assert slim(small_model(), **machinery, dump_to_disk=True) == slim(small_model())


def test_a_type_after_a_name_is_the_one_that_the_caller_feeds_or_gets(unchecked):
    model = slim(parse(CHAIN, WEIGHTS), inputs=["a:int32"], outputs=["y:fp16"])
    onnx.checker.check_model(model, full_check=True)
    a = np.arange(64, dtype=np.int32).reshape(2, 32) % 3
    assert_same([-np.tanh(a).astype(np.float16)], run(model, {"a": a}))


def test_fp32_widens_a_float16_model():
    weights = {"w": WEIGHTS["w"].astype(np.float16)}
    source = parse(
        """(float16[N,32] x) => (float16[N,32] y) { a = MatMul(x, w) b = Cast<to=1>(a) c = Tanh(b)
        d = Cast<to=10>(c) k = Constant<value = float16[1] {16384}>() y = Mul(d, k) }""",
        weights,
    )
    model, x = slim(source, dtype="fp32"), normal(2, 32)
    onnx.checker.check_model(model, full_check=True)
    assert "Cast" not in operators(model)
    assert_same([2 * np.tanh(x @ weights["w"].astype(np.float32))], run(model, {"x": x}))


def test_a_list_of_models_is_described(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert slim([small_model(), str(MODELS / "gru.onnx")], dump_to_disk=True) is None
    assert "GRU" in capsys.readouterr().out
    rows = (tmp_path / "OnnxModel_model_info.csv").read_text().splitlines()
    assert (len(rows), rows[2]) == (3, """,Relu,float,"['N', 4]\"""")


@pytest.mark.parametrize(
    "keywords", [{"dtype": "int8"}, {"skip_fusion_patterns": ["Fusion"]}, {"novel": None}]
)
def test_what_cannot_be_honoured_raises(keywords):
    with pytest.raises(OptionError, match="cannot honour"):
        slim(small_model(), **keywords)


@pytest.mark.parametrize(("shape", "size"), [("x:3,2,4", 3), ("x:-1,2,4", "batch")])
def test_another_shape_for_a_static_model(shape, size):
    source = parse(
        "(float[1,2,4] x) => (float[1,8] y) <int64[2] s = {1, 8}> { a = Reshape(x, s) y = Neg(a) }"
    )
    model, x = slim(source, input_shapes=[shape], model_check=True), normal(3, 2, 4)
    dim = model.graph.input[0].type.tensor_type.shape.dim[0]
    assert (dim.dim_param or dim.dim_value) == size
    assert_same([-x.reshape(3, 8)], run(model, {"x": x}))
