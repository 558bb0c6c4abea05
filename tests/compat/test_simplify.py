import onnx
import pytest

from onnxfold import OptionError
from onnxfold.compat import like_onnxsim, simplify
from onnxfold.errors import MismatchError
from scripts.shim_probes import dense_model, probe
from tests.commands import MODELS, small_model, unrunnable_model
from tests.support import assert_same, make_feed, normal, operators, parse, run


@pytest.fixture
def unchecked(monkeypatch):
    """The keywords' effects need no check, which is slow."""
    optimize = like_onnxsim.optimize
    monkeypatch.setattr(
        like_onnxsim, "optimize", lambda *given, **named: optimize(*given, **named | {"verify": False})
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


def test_what_steers_only_onnxsim_changes_nothing(unchecked):
    source = probe("eliminate_if_with_const_cond")
    machinery = {
        "skip_shape_inference": True,
        "include_subgraph": False,
        "providers": ["CUDAExecutionProvider"],
    }
    assert simplify(source, **machinery, input_fill="ones") == simplify(source)
    with pytest.warns(RuntimeWarning, match="profile asks for a report") as heard:
        simplify(source, profile="")
    assert heard[0].filename == __file__


def test_onnxsims_default_tolerances_count_only_with_check_n(monkeypatch):
    seen, optimize = [], like_onnxsim.optimize

    def spy(*given, **named):
        seen.append((named.get("rtol"), named.get("atol")))
        return optimize(*given, **named | {"verify": False})

    monkeypatch.setattr(like_onnxsim, "optimize", spy)
    for check_n in (0, 1):
        simplify(small_model(), check_n, check_rtol=1e-4, check_atol=0.5)
    assert seen == [(None, 0.5), (1e-4, 0.5)]


def test_weights_that_are_not_constants_survive_as_they_are(tmp_path):
    source = probe("fuse_bn_into_conv")
    model, ok = simplify(source, 1, initializers_as_constants=False, output_path=tmp_path / "o.onnx")
    assert ok and operators(model) == operators(source) and model == onnx.load(tmp_path / "o.onnx")
    assert list(model.graph.input) == list(source.graph.input)
    assert list(model.graph.initializer) == list(source.graph.initializer)


def test_dead_ends_stay_without_becoming_outputs():
    model, ok = simplify(probe("eliminate_deadend"), 1, skipped_optimizers=["eliminate_deadend"])
    onnx.checker.check_model(model, full_check=True)
    assert ok and "Cos" in operators(model) and [info.name for info in model.graph.output] == ["y"]


def replacing(old, new):
    def rewriter(model):
        for node in model.graph.node:
            node.op_type = new if node.op_type == old else node.op_type

    return rewriter


def test_a_custom_rewriter_takes_effect_and_check_n_judges_it():
    source = parse("(float[4] x) => (float[4] y) { a = Identity(x) b = Sin(a) y = Sum(a, b) }")
    model, ok = simplify(source, 1, custom_rewriter=replacing("Sum", "Add"))
    assert ok and operators(model) == ["Sin", "Add"]
    with pytest.warns(RuntimeWarning, match="mismatch"):
        assert simplify(source, 1, custom_rewriter=replacing("Sin", "Cos"))[1] is False


@pytest.mark.parametrize(("threshold", "files"), [("1KB", 2), ("100MB", 1)])
def test_external_data_threshold(unchecked, tmp_path, threshold, files):
    simplify(MODELS / "gru.onnx", output_path=tmp_path / "o.onnx", external_data_threshold=threshold)
    assert len(list(tmp_path.iterdir())) == files


def test_extra_optimizers_with_a_counterpart(unchecked):
    extras = ["fuse_matmul_into_conv", "set_unique_name_for_nodes"]
    model, _ = simplify(dense_model(), extra_optimizers=extras)
    names = {node.name for node in model.graph.node} - {""}
    assert "Conv" in operators(model) and len(names) == len(model.graph.node)


@pytest.mark.parametrize(
    "keywords",
    [
        {"function_rewrite_rules": [(None, None)]},
        {"extra_optimizers": ["nf4"]},
        {"skipped_optimizers": ["fuse_bn_in_conv"]},
        {"novel": 0},
    ],
)
def test_what_cannot_be_honoured_raises(keywords):
    with pytest.raises(OptionError, match="cannot honour"):
        simplify(small_model(), **keywords)


def test_another_shape_for_a_static_model():
    with pytest.warns(RuntimeWarning, match="changed nothing"):
        model, ok = simplify(dense_model(), 1, overwrite_input_shapes={"x": [3, 0]})
    assert ok and dims(model) == [3, 8]
