import onnx
import pytest

from onnxfold import OptionError
from onnxfold.compat import like_onnxsim, simplify
from onnxfold.errors import MismatchError
from tests.commands import MODELS, small_model, unrunnable_model
from tests.support import assert_same, make_feed, normal, operators, parse, run


@pytest.fixture
def unchecked(monkeypatch):
    """The keywords' effects need no check, which is slow."""
    optimize = like_onnxsim.optimize
    monkeypatch.setattr(
        like_onnxsim, "optimize", lambda *given, **named: optimize(*given, **named, verify=False)
    )


def dims(model):
    return [dim.dim_param or dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]


def test_the_usual_call():
    source = onnx.load(MODELS / "cnn_batchnorm.onnx")
    before = source.SerializeToString()
    model, ok = simplify(source, 3)
    assert ok is True and "BatchNormalization" not in operators(model)
    assert source.SerializeToString() == before
    feed = make_feed(source)
    assert_same(run(source, feed), run(model, feed))


def test_a_check_that_cannot_run_is_not_ok_where_one_was_asked_for():
    with pytest.warns(RuntimeWarning, match="unverified"):
        assert simplify(unrunnable_model(), check_n=1)[1] is False


def test_a_mismatch_gives_back_the_source(monkeypatch):
    def differ(*given, **named):
        raise MismatchError("the outputs differ")

    monkeypatch.setattr(like_onnxsim, "optimize", differ)
    with pytest.warns(RuntimeWarning, match="differ"):
        model, ok = simplify(small_model())
    assert (operators(model), ok) == (["Identity", "Relu"], False)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"overwrite_input_shapes": {"x": [3, 4]}}, [3, 4]),
        ({"input_shapes": {None: [3, 4]}}, [3, 4]),
        ({"input_shapes": {"x": [3, 4]}, "dynamic_input_shape": True}, ["N", 4]),
        ({"test_input_shapes": {"x": [3, 4]}, "input_fill": "random"}, ["N", 4]),
    ],
)
def test_shapes(unchecked, keywords, expected):
    assert dims(simplify(small_model(), **keywords)[0]) == expected


def test_input_data_reaches_the_check():
    with pytest.raises(OptionError, match="wrong"):
        simplify(small_model(), input_data={"wrong": normal(1, 4)})


@pytest.mark.parametrize(
    "keywords",
    [{"skip_fuse_bn": True}, {"skipped_optimizers": ["fuse_bn_into_conv"]}, {"perform_optimization": False}],
)
def test_batchnorm_stays_on_request(unchecked, keywords):
    path = str(MODELS / "cnn_batchnorm.onnx")
    counts = [
        operators(m).count("BatchNormalization") for m in (onnx.load(path), simplify(path, **keywords)[0])
    ]
    assert counts[0] == counts[1] > 0


def test_unused_outputs_go_and_inputs_stay(unchecked):
    source = parse("(float[4] a, float[4] b) => (float[4] y, float[4] z) { y = Neg(a) z = Abs(b) }")
    model, _ = simplify(source, unused_output=["z"])
    assert (operators(model), len(model.graph.input), len(source.graph.output)) == (["Neg"], 2, 2)


def test_initializers_leave_the_inputs_unless_mutable(unchecked):
    source = parse("(float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }", {"w": normal(4)})
    assert [len(simplify(source, mutable_initializer=m)[0].graph.input) for m in (False, True)] == [1, 2]


def test_size_threshold_opset_and_output_path(unchecked, tmp_path):
    source = parse("() => (float[9000] y) <int64[1] s = {9000}> { c = ConstantOfShape(s) y = Cos(c) }")
    assert operators(simplify(source, tensor_size_threshold="1KB")[0])
    simplify(source, tensor_size_threshold="1MB", target_opset_version=19, output_path=tmp_path / "o.onnx")
    written = onnx.load(tmp_path / "o.onnx")
    assert set(operators(written)) <= {"Identity"} and written.opset_import[0].version == 19


@pytest.mark.parametrize(
    "keywords",
    [{"skip_shape_inference": True}, {"custom_rewriter": print}, {"skipped_optimizers": ["x"]}, {"novel": 0}],
)
def test_what_cannot_be_honoured_raises(keywords):
    with pytest.raises(OptionError, match="cannot honour"):
        simplify(small_model(), **keywords)
