"""tract is the witness that a lowering helps: it runs what it got wrong or refused before."""

import numpy as np
import onnx
import pytest

import onnxfold
from tests.support import make_feed, normal, operators, parse, run

tract = pytest.importorskip("tract")


def is_right_in_tract(model, path, feed, want):
    onnx.save(model, path)
    try:
        results = tract.onnx().load(path).into_model().into_runnable().run(list(feed.values()))
    except tract.TractError:
        return False
    return all(np.allclose(a.to_numpy(), b, atol=1e-4) for a, b in zip(results, want, strict=True))


def gru(attributes, steps=5, lengths=False):
    return parse(
        f"""(float[{steps},2,3] x {", int32[2] lengths" * lengths})
        => (float[{steps},1,2,4] y, float[1,2,4] h)
        {{ y, h = GRU<hidden_size=4 {attributes}>(x, w, r, b {", lengths" * lengths}) }}""",
        {"w": normal(1, 12, 3), "r": normal(1, 12, 4), "b": normal(1, 24)},
        opset=17,
        ir=8,
    )


LACKING = {
    "reverse GRU": gru(', direction="reverse"'),
    "reverse GRU of unknown length": gru(', direction="reverse"', steps="t"),
    "clipped GRU": gru(", clip=0.5"),
    "GRU with short sequences": gru("", lengths=True),
    "int16 Q/DQ": parse(
        "(float[9] x) => (float[9] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }",
        {"s": np.float32(0.013), "z": np.int16(5)},
        opset=21,
    ),
}


@pytest.mark.parametrize("name", LACKING)
def test_tract_runs_it_only_after_lowering(name, tmp_path):
    model, path = LACKING[name], tmp_path / "model.onnx"
    feed = make_feed(model, t=5)
    if "lengths" in feed:
        feed["lengths"] = np.array([5, 2], np.int32)
    want = run(model, feed)
    assert not is_right_in_tract(model, path, feed, want)
    lowered = onnxfold.optimize(model, target="tract", verify=False).model
    assert is_right_in_tract(lowered, path, feed, want)


def test_a_gru_that_tract_runs_stays(tmp_path):
    model = gru("")
    result, feed = onnxfold.optimize(model, target="tract", verify=False).model, make_feed(model)
    assert operators(result) == ["GRU"]
    assert is_right_in_tract(result, tmp_path / "model.onnx", feed, run(model, feed))


@pytest.mark.parametrize("opset", [9, 13])
def test_a_squeeze_names_the_axes_that_the_shape_proves(opset, tmp_path):
    model = parse("(float[1,3,1] x) => (float[3] y) { y = Squeeze(x) }", opset=opset, ir=8)
    result, feed = onnxfold.optimize(model, target="tract", verify=False).model, make_feed(model)
    (node,) = result.graph.node
    assert len(node.input) + len(node.attribute) == 2
    assert is_right_in_tract(result, tmp_path / "model.onnx", feed, run(model, feed))


def test_a_squeeze_of_a_size_that_may_be_1_is_reported():
    model = parse("(float[n,3,1] x) => (float[?] y) { s = Squeeze(x) y = Sin(s) }", opset=9, ir=8)
    (finding,) = onnxfold.optimize(model, target="tract", verify=False).report["models"][0]["left_alone"]
    assert "--dim n=N" in finding["reason"]
