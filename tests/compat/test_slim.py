import numpy as np
import onnx
import pytest

from onnxfold import OptionError, UnverifiedError
from onnxfold.compat import like_onnxslim, slim
from tests.commands import MODELS, small_model, unrunnable_model
from tests.support import assert_same, normal, operators, parse, run

CHAIN = "(float[N,32] x) => (float[N,32] y) { a = MatMul(x, w) b = Tanh(a) y = Neg(b) }"
WEIGHTS = {"w": normal(32, 32) / 8}


@pytest.fixture
def unchecked(monkeypatch):
    optimize = like_onnxslim.optimize
    monkeypatch.setattr(
        like_onnxslim, "optimize", lambda *given, **named: optimize(*given, **named, verify=False)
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


def test_each_name_of_theirs_stands_for_passes_of_ours():
    from onnxfold.compat.keywords import _PASSES
    from onnxfold.rewrite.registry import PASSES

    assert {name for names in _PASSES.values() for name in names} <= PASSES.keys()


@pytest.mark.parametrize(
    "keywords",
    [
        {"dtype": "int8"},
        {"outputs": ["y:fp16"]},
        {"no_shape_infer": True},
        {"skip_optimizations": ["dead_node_elimination"]},
        {"save_as_external_data": True},
        {"novel": None},
    ],
)
def test_what_cannot_be_honoured_raises(keywords):
    with pytest.raises(OptionError, match="cannot honour"):
        slim(small_model(), **keywords)
