from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxfold
from tests.support import all_nodes, normal, operators, parse

MODELS = Path(__file__).parents[3] / "models"
WEIGHTS = {"w": normal(40, 40) / 6, "v": normal(40, 40, seed=1) / 6}


def halved(source, **options):
    result = onnxfold.optimize(source, fp16=True, strict=True, debug=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def half_operators(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    half = {i.name for i in graph.value_info if i.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return [node.op_type for node in graph.node if node.output[0] in half and node.op_type != "Cast"]


def between_layers(nodes, weights=None):
    text = f"(float[N,40] x) => (float[N,40] y) {{ a = MatMul(x, w) {nodes} y = MatMul(b, v) }}"
    return parse(text, WEIGHTS | {name: np.float32(value) for name, value in (weights or {}).items()})


@pytest.mark.parametrize("name", ["cnn_batchnorm", "gru", "transformer_block"])
def test_weights_halve_behind_the_same_interface_with_casts_only_at_its_ends(name):
    source = onnx.load(MODELS / f"{name}.onnx")
    model = halved(source).model
    assert (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    assert TensorProto.FLOAT not in {tensor.data_type for tensor in model.graph.initializer}
    assert operators(model).count("Cast") == 2


def test_values_that_overflow_stay_in_float32():
    model = between_layers("s = Sinh(a) t = Mul(s, k) u = Mul(t, s) r = Mul(u, u) b = Atan(r)", {"k": 900})
    result = halved(model)
    assert not {"Atan"} & set(half_operators(result.model))
    assert half_operators(result.model).count("MatMul") == 2
    assert "do not fit float16" in " ".join(result.report["models"][0]["notes"])


@pytest.mark.parametrize("constant", [1e-12, -3e38])
def test_constants_outside_float16s_range_are_not_converted(constant):
    model = halved(between_layers("p = Max(a, k) b = Sin(p)", {"k": constant})).model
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
    assert not {"Mul", "Sin"} & set(half_operators(halved(model).model))


def test_the_user_can_keep_an_operator_in_float32():
    model = between_layers("b = Tanh(a)")
    assert "Tanh" in half_operators(halved(model).model)
    assert "Tanh" not in half_operators(halved(model, passes={"convert-fp16": {"float32-ops": "Tanh"}}).model)


def test_layers_inside_a_branch_are_converted():
    nodes = """c = Greater(k, limit) b = If(c) <then_branch = t () => (float[N,40] p) { p = MatMul(a, w) },
        else_branch = e () => (float[N,40] q) { q = Neg(a) }>"""
    model = between_layers(nodes, {"limit": 0})
    model.graph.input.append(onnx.helper.make_tensor_value_info("k", TensorProto.FLOAT, []))
    result = halved(model).model
    graphs = [result.graph, *[a.g for node in all_nodes(result.graph) for a in node.attribute]]
    assert {t.data_type for graph in graphs for t in graph.initializer if t.dims} == {TensorProto.FLOAT16}
