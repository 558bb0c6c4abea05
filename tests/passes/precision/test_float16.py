from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import onnxfold
from onnxfold.infer import Inference
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.to_proto import model_to_proto
from onnxfold.passes.precision.ranges import expose_loop_ranges
from tests.support import all_nodes, assert_same, normal, operators, parse, plain_session, rewritten, run

MODELS = Path(__file__).parents[3] / "models"
WEIGHTS = {"w": normal(40, 40) / 6, "v": normal(40, 40, seed=1) / 6}


def converted(source, **options):
    result = onnxfold.optimize(source, fp16=True, strict=True, debug=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def float16_operators(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    narrow = {i.name for i in graph.value_info if i.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return [node.op_type for node in graph.node if node.output[0] in narrow and node.op_type != "Cast"]


def between_layers(nodes, weights=None):
    text = f"(float[N,40] x) => (float[N,40] y) {{ a = MatMul(x, w) {nodes} y = MatMul(b, v) }}"
    return parse(text, WEIGHTS | {name: np.float32(value) for name, value in (weights or {}).items()})


@pytest.mark.parametrize("name", ["cnn_batchnorm", "gru", "transformer_block"])
def test_weights_halve_behind_the_same_interface_with_casts_only_at_its_ends(name):
    source = onnx.load(MODELS / f"{name}.onnx")
    model = converted(source).model
    assert (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    assert TensorProto.FLOAT not in {tensor.data_type for tensor in model.graph.initializer}
    assert operators(model).count("Cast") == 2


def test_values_that_overflow_stay_in_float32():
    model = between_layers("s = Sinh(a) t = Mul(s, k) u = Mul(t, s) r = Mul(u, u) b = Atan(r)", {"k": 900})
    result = converted(model)
    assert not {"Atan"} & set(float16_operators(result.model))
    assert float16_operators(result.model).count("MatMul") == 2
    assert "may not fit float16" in " ".join(result.report["models"][0]["notes"])


@pytest.mark.parametrize("constant", [1e-12, -3e38])
def test_constants_outside_float16s_range_are_not_converted(constant):
    model = converted(between_layers("p = Max(a, k) b = Sin(p)", {"k": constant})).model
    kept = [
        onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.data_type == TensorProto.FLOAT
    ]
    assert kept == [np.float32(constant)]


def test_positions_are_counted_in_float32():
    nodes = """n = Shape<end=1>(x) count = Squeeze(n) i = Range(zero, count, one) f = Cast<to=1>(i)
        column = Unsqueeze(f, last) angle = Mul(column, k) wave = Sin(angle) b = Add(a, wave)"""
    model = between_layers(nodes, {"k": 0.37})
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(value), name)
        for name, value in {"zero": 0, "one": 1, "last": [1]}.items()
    )
    assert not {"Mul", "Sin"} & set(float16_operators(converted(model).model))


def test_the_user_can_keep_an_operator_in_float32():
    model = between_layers("b = Tanh(a)")
    assert "Tanh" in float16_operators(converted(model).model)
    assert "Tanh" not in float16_operators(
        converted(model, passes={"convert-fp16": {"float32-ops": "Tanh"}}).model
    )


def test_layers_inside_a_branch_are_converted():
    nodes = """c = Greater(k, limit) b = If(c) <then_branch = t () => (float[N,40] p) { p = MatMul(a, w) },
        else_branch = e () => (float[N,40] q) { q = Neg(a) }>"""
    model = between_layers(nodes, {"limit": 0})
    model.graph.input.append(onnx.helper.make_tensor_value_info("k", TensorProto.FLOAT, []))
    result = converted(model).model
    graphs = [result.graph, *[a.g for node in all_nodes(result.graph) for a in node.attribute]]
    assert {t.data_type for graph in graphs for t in graph.initializer if t.dims} == {TensorProto.FLOAT16}


def unmeasured(model, ranges=None, **plan):
    """Convert in this process, as if a run had measured these ranges or none."""
    result = rewritten(model, enable=["convert-fp16"], ranges=ranges or {}, **plan).model
    onnx.checker.check_model(result, full_check=True)
    return result


@pytest.mark.parametrize(
    ("nodes", "scale"),
    [
        ("s = Mul(a, a) b = Sqrt(s)", 300),
        ("s = Mul(a, a) m = ReduceMean(s) r = Sqrt(m) b = Div(a, r)", 300),
        ("s = Mul(a, a) m = ReduceMean(s) r = Sqrt(m) b = Div(a, r)", 1e-3),
        ("n = ReduceL2(a) c = Max(n, tiny) b = Div(a, c)", 0),
        ("n = Abs(a) c = Add(n, tiny) r = Reciprocal(c) b = Mul(a, r)", 0),
        ("c = Greater(a, zero) m = Where(c, zero, lowest) s = Add(a, m) b = Softmax(s)", 0),
    ],
)
def test_squares_epsilons_and_masks_hold_on_inputs_that_no_test_had(nodes, scale):
    source = between_layers(nodes, {"tiny": 1e-12, "zero": 0, "lowest": np.finfo(np.float32).min})
    result, feed = unmeasured(source), {"x": normal(3, 40) * np.float32(scale)}
    assert float16_operators(result)[0] == "MatMul"
    assert not {"Mul", "Sqrt", "Div", "Softmax"} & set(float16_operators(result))
    assert_same(run(source, feed), run(result, feed), 1e-2)


@pytest.mark.parametrize(("epsilon", "is_float16"), [(1e-5, True), (1e-12, False)])
def test_an_epsilon_in_an_attribute_must_fit(epsilon, is_float16):
    text = f"""(float[N,2,40] x) => (float[N,2,40] y) {{
        a = MatMul(x, w) b = InstanceNormalization<epsilon={epsilon:.1e}>(a, g, g) y = MatMul(b, v) }}"""
    result = unmeasured(parse(text, WEIGHTS | {"g": normal(2)}))
    assert ("InstanceNormalization" in float16_operators(result)) == is_float16


def test_arithmetic_on_the_inputs_is_done_before_the_cast():
    text = "(float[N,1] t) => (float[N,40] y) { angle = Mul(t, f) wave = Sin(angle) y = MatMul(wave, w) }"
    assert float16_operators(unmeasured(parse(text, WEIGHTS | {"f": normal(40)}))) == ["MatMul"]


def test_no_cast_parts_an_operator_from_its_dequantizers():
    nodes = "q = QuantizeLinear(a, s) d = DequantizeLinear(q, s) e = DequantizeLinear(u, s) b = MatMul(d, e)"
    model = between_layers(nodes, {"s": 0.1})
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(40, dtype=np.int8), "u"))
    nodes = unmeasured(model).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert [node.op_type for node in nodes if dequantized & set(node.input)] == ["MatMul"]


def looped(size):
    text = f"""(float[N,{size}] x) => (float[N,{size}] y) {{ y = Loop(n, yes, x) <body =
        b (int64 i, bool c, float[N,{size}] s) => (bool d, float[N,{size}] r) {{
            d = Identity(c) a = MatMul(s, w) r = Softsign(a) }}> }}"""
    return parse(text, {"w": normal(size, size), "n": np.int64(20), "yes": np.array(True)})


def test_a_body_that_no_run_reached_computes_in_float32_on_float16_weights():
    source = looped(128)
    result = unmeasured(source, {"x": 1.0, "y": 1.0})
    body = next(node for node in result.graph.node if node.op_type == "Loop").attribute[0].g
    assert "Cast" not in [node.op_type for node in body.node]
    assert result.ByteSize() < 0.55 * source.ByteSize()


def test_the_magnitudes_of_each_step_of_a_loop_can_be_fetched():
    source = looped(4)
    model = model_from_proto(source)
    Inference(model).infer_all()
    expose_loop_ranges(model)
    probe = model_to_proto(model)
    probe.graph.output.append(onnx.helper.make_tensor_value_info("a (range)", TensorProto.FLOAT, None))
    x = normal(3, 4)
    peaks = run(probe, {"x": x})[1]
    assert peaks.shape == (20,)
    assert peaks[0] == pytest.approx(np.abs(x @ normal(4, 4)).max())


def test_it_converts_without_any_other_pass():
    result = rewritten(between_layers("b = Relu(a)"), only=["convert-fp16"]).model
    assert float16_operators(result) == ["MatMul", "Relu", "MatMul"]


@pytest.mark.parametrize(("gain", "casts"), [(1, 2), (1e5, 0)])
def test_a_body_is_converted_if_its_measured_values_fit(gain, casts):
    source = looped(40)
    source.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(WEIGHTS["w"] * np.float32(gain) / 8, "w")
    )
    assert operators(converted(source).model).count("Cast") == casts


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        (
            "p = Sigmoid(a) c = Clip(p, low, high) n = Sub(one, c) b = Log(n)",
            {"low": 1e-4, "high": 0.9999, "one": 1},
        ),
        ("p = Tanh(a) c = Clip(p, low, high) b = Atanh(c)", {"low": -0.9999, "high": 0.9999}),
        ("r = Relu(a) c = Add(r, floor) b = Log(c)", {"floor": [1e-10] + [1] * 39}),
    ],
)
def test_guards_against_infinities_keep_their_margin(nodes, weights):
    model = converted(between_layers(nodes, weights)).model
    assert "MatMul" in float16_operators(model) and not {"Clip", "Add"} & set(float16_operators(model))
    assert np.isfinite(run(model, {"x": normal(8, 40) * 100})[0]).all()


@pytest.mark.parametrize(
    "masking",
    [
        "s = Add(a, m) b = Softmax(s)",
        "t = Tanh(a) u = Transpose(m) n = Transpose(u) s = Add(n, t) b = Softmax(s)",
        "t = Tanh(a) s = Min(t, m) b = Tanh(s)",
        "s = Gemm(a, w, m) r = Mul(s, k) b = Softmax(r)",
    ],
)
def test_a_mask_input_may_hold_the_lowest_float(masking):
    model = between_layers(masking, {"k": 0.5})
    model.graph.input.append(onnx.helper.make_tensor_value_info("m", TensorProto.FLOAT, ["N", 40]))
    feed = {"x": normal(2, 40), "m": np.zeros((2, 40), np.float32)}
    feed["m"][0] = np.finfo(np.float32).min
    result = onnxfold.optimize(model, fp16=True, verify=False).model
    with np.errstate(over="raise"):  # onnxruntime's CPU kernels would hide it, by computing in float32.
        (got,) = ReferenceEvaluator(result).run(None, feed)
    assert_same(run(model, feed)[0], got, rtol=0.01)
    assert TensorProto.FLOAT16 in {tensor.data_type for tensor in result.graph.initializer}


def test_a_ban_keeps_one_node_in_float32():
    model = between_layers("t = Tanh(a) m = MatMul(t, w) b = Tanh(m)")
    assert float16_operators(unmeasured(model)).count("MatMul") == 3
    result = unmeasured(model, bans=frozenset({("convert-to-float16", 4)}))
    assert float16_operators(result) == ["MatMul", "Tanh", "MatMul", "Tanh"]
    assert operators(result)[-2:] == ["Cast", "MatMul"]


TOWERS = """({0}[N,T,40] a, {0}[N,T,40] b) => (float[N,?,?] y) {{
    fa = Cast<to=1>(a) pa = MatMul(fa, w) ha = Tanh(pa) ja = MatMul(ha, v) q = Sigmoid(ja)
    fb = Cast<to=1>(b) pb = MatMul(fb, v) hb = Tanh(pb) jb = MatMul(hb, w) k = Sigmoid(jb)
    t = Transpose<perm=[0,2,1]>(k) y = MatMul(q, t) }}"""


@pytest.mark.parametrize(
    ("kind", "dtype", "reshapes"), [("float16", np.float16, 2), ("float", np.float32, 0)]
)
def test_inputs_that_share_a_dim_name_may_differ_in_size(kind, dtype, reshapes):
    source = parse(TOWERS.format(kind), WEIGHTS)
    feed = {"a": normal(2, 5, 40, dtype=dtype), "b": normal(2, 7, 40, dtype=dtype)}
    result = unmeasured(source)
    for got in (run(result, feed), plain_session(result).run(None, feed)):
        assert_same(run(source, feed), got, 1e-2)
    assert operators(result).count("Reshape") == reshapes
    assert operators(rewritten(result).model) == operators(result)


def test_the_check_covers_unequal_dims_of_one_name():
    check = converted(parse(TOWERS.format("float16"), WEIGHTS)).report["models"][0]["check"]
    assert "unequal dims" in " ".join(check["covered"])
    assert "unequal dims" not in " ".join(check["not_covered"])
