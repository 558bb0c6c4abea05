import numpy as np
import pytest
from onnx import TensorProto

import onnxfold
from tests.support import assert_same, normal, parse, run

SCALED = parse(
    """(float[N,16] x, float k, float[N,16] other) => (float[N,16] y, float[N,16] z) {
    a = MatMul(x, w) b = Mul(a, k) y = MatMul(b, w) z = Relu(other) }""",
    {"w": normal(16, 16) * 3},
)


@pytest.mark.parametrize("edit", [{"pin": {"k": 2}}, {"outputs": ["y"]}])
def test_fp16_measures_on_all_the_users_data_when_an_edit_removes_an_input(edit, tmp_path):
    small = {"x": normal(2, 16), "k": np.array(2, np.float32), "other": normal(2, 16)}
    large = small | {"x": small["x"] * 3000}
    for number, feed in enumerate((small, large, small)):
        np.savez(tmp_path / f"{number}.npz", **feed)
    assert np.abs(run(SCALED, large)[0]).max() > 65504
    result = onnxfold.optimize(SCALED, fp16=True, data=tmp_path, **edit)
    assert result.status == "verified"


def test_one_number_fills_a_pin_whose_shape_a_flag_fixes():
    model = parse("(float[S] x, float[S] mask) => (float[S] y) { y = Mul(x, mask) }")
    result = onnxfold.optimize(model, pin=["mask=2"], dim=["S=3"])
    assert result.status == "verified"
    assert_same([normal(3) * 2], run(result.model, {"x": normal(3)}))


def test_fp16_reaches_into_a_loop_whose_ranges_it_measured():
    model = parse(
        """(float[2,128] x) => (float[2,128] y) {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[2,128] s) => (bool d, float[2,128] t) {
            d = Identity(c) p = MatMul(s, w) t = Softsign(p) }> }""",
        {"w": normal(128, 128) / 12, "trips": np.array(3), "go": np.array(True)},
    )
    result = onnxfold.optimize(model, fp16=True)
    assert result.status == "verified"
    (loop,) = (node for node in result.model.graph.node if node.op_type == "Loop")
    body = loop.attribute[0].g
    stored = {weight.name: weight.data_type for weight in body.initializer}
    (product,) = (node for node in body.node if node.op_type == "MatMul")
    assert stored.get(product.input[1]) == TensorProto.FLOAT16
